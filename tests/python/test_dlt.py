"""dlt's resources as sources. The manual's REST API example reads a paged server on loopback."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

TOKEN = "shop-token-1234"


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        shop, query = self.server, {name: value for name, (value,) in parse_qs(urlsplit(self.path).query).items()}
        since, start = query["updated_since"], int(query.get("start", 0))
        shop.asked.append((since, start))
        if start and shop.interrupt:
            return shop.interrupt()
        rows = [row for row in shop.orders if row["updated"] >= since]
        following = f"{shop.url}/orders?{urlencode({'updated_since': since, 'start': start + 2})}"
        body = json.dumps({"data": rows[start : start + 2], "next": following if rows[start + 2 :] else None})
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def order(number):
    return {"id": number, "updated": f"2026-03-{number:02}T09:00:00Z", "customer": {"town": f"town {number}"}}


@pytest.fixture
def shop(home):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    home.put("shop.py", re.findall(r"```python shop\.py\n(.*?)```", manual, re.DOTALL)[0])
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.url, server.asked, server.interrupt = f"http://127.0.0.1:{server.server_port}", [], None
        server.orders = [order(number) for number in range(1, 6)]
        home.put(".env", f"SHOP_URL={server.url}\nSHOP_TOKEN={TOKEN}\nNO_PROXY=127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def table(home, path="shop.py:orders", **cells):
    home.one_table([{"table": "dw.part", "column": "*"}], path, **cells)


def test_all_pages_load_and_then_only_what_changed(home, shop):
    table(home, watermark="updated")
    home.load()
    shop.orders[0] = order(9) | {"id": 1}
    (load,) = home.load()
    assert shop.asked == [*(("1970-01-01T00:00:00Z", start) for start in (0, 2, 4)), ("2026-03-05T09:00:00Z", 0)]
    assert (load.counts.read, load.counts.updated) == (1, 1)
    assert home.rows('id, "customer.town"') == [(1, "town 9"), *((n, f"town {n}") for n in range(2, 6))]


def test_a_run_that_is_killed_between_pages_loses_and_repeats_nothing(home, shop):
    table(home, load="append", watermark="updated")
    home.load()
    shop.orders += map(order, range(6, 12))
    shop.interrupt = lambda: run.kill()
    run = subprocess.Popen([sys.executable, "-m", "metaflow_dagster", "run"], cwd=home.path)
    assert run.wait(120) != 0 and shop.asked[-1] == ("2026-03-05T09:00:00Z", 2)
    assert len(home.rows("id")) == 5
    shop.interrupt = None
    home.load()
    assert home.rows("id") == [(number,) for number in range(1, 12)]


def test_a_refused_token_fails_the_table_and_is_not_shown(home, shop):
    table(home, watermark="updated")
    home.put(".env", f"SHOP_URL={shop.url}\nSHOP_TOKEN=stale-token\nNO_PROXY=127.0.0.1")
    (result,) = home.run().tables
    assert "shop.py:orders raised HTTPError: 401" in result.failure and "stale-token" not in result.failure


RESOURCES = """\
import dlt

@dlt.resource(primary_key="id")
def plain(since=0, word=dlt.secrets.value):
    yield [{"id": 1, "word": word}]

@dlt.resource
def broken():
    yield {"id": 1 / 0}

@dlt.source
def both():
    return plain, broken

def chosen():
    return both().with_resources("plain")

bound = plain(word="sesame")
routed = dlt.resource([{"id": 1}], name="routed", table_name=lambda row: "a")
"""


@pytest.mark.parametrize("name", ["plain", "chosen", "bound"])
def test_a_resource_brings_its_key_and_finds_its_secrets_in_the_home(home, name):
    home.put("shop.py", RESOURCES)
    home.put(".dlt/secrets.toml", "[sources.shop]\nword = 'sesame'")
    table(home, f"shop.py:{name}")
    home.load()
    home.load()
    assert home.rows("id, word") == [(1, "sesame")]


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("broken", "shop.py:9: shop.py:broken raised ZeroDivisionError"),
        ("both", "2 resources (plain, broken)"),
        ("routed", "several tables"),
    ],
)
def test_a_resource_that_raises_or_feeds_several_tables(home, name, says):
    home.put("shop.py", RESOURCES)
    table(home, f"shop.py:{name}", load="replace")
    assert says in home.run().tables[0].failure
