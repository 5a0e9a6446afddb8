import asyncio
import base64
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest
from obstore.store import from_url

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec
from tests.object_stores import AZURITE_ACCOUNT, new_bucket, new_container


def paths(connection, pattern="in/*.csv", store=None, **parameters):
    files = (store or open_store(connection)).files(DatasetSpec("feed", pattern, connection), parameters)
    return [file.path for file in files]


def fill(connection, names):
    client = from_url(connection.url, config=connection.options, client_options={"allow_http": True})

    async def put_all():
        for start in range(0, len(names), 20):
            await asyncio.gather(*(client.put_async(name, b"a") for name in names[start : start + 20]))

    asyncio.run(put_all())


def failure(connection):
    with pytest.raises(Unavailable, match="'lake'") as raised:
        paths(connection)
    assert raised.value.__context__ is None
    return str(raised.value)


@pytest.fixture
def busy_store():
    """An S3 endpoint that answers with the given statuses, and then with an empty listing."""
    statuses, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult></ListBucketResult>")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "us-east-1"}
        keys = {"access_key_id": "loader-id", "secret_access_key": "s3cr3t-word"}
        yield ConnectionSpec("lake", "object_store", "s3://lake", options | keys), statuses, requests
        server.shutdown()


@pytest.mark.parametrize(("new", "count"), [(new_container, 5010), (new_bucket, 1010)])
def test_a_listing_goes_past_the_first_page(new, count):
    connection, names = new(), [f"in/{number}.csv" for number in range(count)]
    fill(connection, names)
    assert paths(connection) == paths(connection, "**/*.csv") == names


def test_a_data_lake_url_names_its_account_and_container():
    connection = new_container()
    fill(connection, ["zone/in/a.csv"])
    url = f"abfss://{connection.url.removeprefix('az://')}@{AZURITE_ACCOUNT}.dfs.core.windows.net/zone"
    assert paths(replace(connection, url=url)) == ["in/a.csv"]


def test_an_object_that_marks_a_folder_is_no_file():
    connection = new_bucket()
    fill(connection, ["in/x/a.csv"])
    urlopen(Request(f"{connection.options['endpoint']}/{connection.url[5:]}/in/y/", method="PUT")).close()
    assert paths(connection, "**/*") == ["in/x/a.csv"]


def put_keys(connection, *keys):
    """Keys that obstore cannot write. One that ends in a slash is a folder's marker."""
    for key in keys:
        address = f"{connection.options['endpoint']}/{connection.url[5:]}/{quote(key)}"
        body = b"" if key.endswith(("/", "empty.csv")) else b"a"
        urlopen(Request(address, body, {"Content-Type": "text/csv"}, method="PUT")).close()


@pytest.mark.parametrize("strays", [(), ("in//notes.txt",)])
def test_a_folder_may_be_named_like_a_file(strays):
    connection = new_bucket()
    put_keys(connection, "in/a.csv", "in/a.csv/", "in/empty.csv", "in/old.csv/", *strays)
    assert paths(connection) == paths(connection, "**/*.csv") == ["in/a.csv", "in/empty.csv"]


@pytest.mark.parametrize("new", [new_container, new_bucket])
def test_an_empty_object_with_others_below_it_is_a_folder(new):
    connection = new()
    fill(connection, ["in/a.csv", "in/spark.csv/part-0"])
    from_url(connection.url, config=connection.options, client_options={"allow_http": True}).put("in/spark.csv", b"")
    assert paths(connection) == ["in/a.csv"]


def test_a_key_that_cannot_be_read_matters_only_to_a_path_that_fits_it():
    bucket = new_bucket()
    put_keys(bucket, "raw/in/a b+é.csv", "raw/in/x/b.csv")
    connection = replace(bucket, url=f"{bucket.url}/raw")
    store, dataset = open_store(connection), DatasetSpec("feed", "in/**/*.csv", connection)
    before = store.files(dataset, {})
    put_keys(bucket, "raw/in//notes.txt", "raw/in/x/a\tb.txt", "raw/in/y//")
    after = store.files(dataset, {})
    assert [(file.path, file.signature) for file in after] == [(file.path, file.signature) for file in before]
    assert len({store.digest(file) for file in after}) == 1
    put_keys(bucket, "raw/in//c.csv")
    assert paths(connection) == ["in/a b+é.csv"]
    with pytest.raises(Held, match=r"in//c\.csv.*Rename"):
        store.files(dataset, {})


@pytest.mark.parametrize("new", [new_container, new_bucket])
def test_a_missing_container_is_not_an_empty_one(new):
    connection = new()
    assert "404" in failure(replace(connection, url=f"{connection.url}x"))


def test_a_wrong_key_or_signature_is_not_shown():
    connection, key = new_container(), base64.b64encode(b"s3cr3t-word").decode()
    assert key not in failure(replace(connection, options=connection.options | {"account_key": key}))
    unsigned = {name: value for name, value in connection.options.items() if name != "account_key"}
    message = failure(replace(connection, options=unsigned | {"sas_key": "sv=2021-08-06&sp=rl&sig=s3cr3t%2Bword"}))
    assert "s3cr3t" not in message
    assert "sv=" not in message


def test_an_unknown_option_is_named(busy_store):
    connection = busy_store[0]
    assert "colour" in failure(replace(connection, options=connection.options | {"colour": "red"}))


def test_a_busy_store_is_asked_again(busy_store):
    connection, statuses, requests = busy_store
    statuses += [503, 500]
    assert (paths(connection), len(requests)) == ([], 3)


def test_tables_share_a_listing_and_its_failure(busy_store):
    connection, statuses, requests = busy_store
    statuses.append(403)
    store = open_store(connection)
    for table in "abc":
        with pytest.raises(Unavailable, match="403"):
            paths(connection, "{table}.csv", store, table=table)
    assert [paths(connection, "{table}.csv", store, table=table) for table in "abc"] == [[], [], []]
    assert len(requests) == 2
