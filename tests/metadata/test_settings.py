"""settings.toml, its variables and its secrets."""

import traceback
from datetime import timedelta

import pytest
from sqlalchemy import make_url

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.metadata.secrets import public_options, redact, safe_url
from metaflow_dagster.metadata.settings import read_settings
from tests.metadata.seed_homes import FEED, assert_one, problems_of, write

SECRET = "s3cr3t-word"
SHARED = 'warehouse = "postgresql://db/dw"\nrepository = "postgresql://db/meta"\nbroker = "redis://queue"\n'


def settings_of(home, text):
    return read_settings(write(home, settings=text))


def test_defaults_need_no_file(tmp_path):
    settings = read_settings(tmp_path)
    assert settings.warehouse == f"duckdb:///{tmp_path.as_posix()}/warehouse.duckdb"
    assert settings.repository == f"sqlite:///{tmp_path.as_posix()}/.mfd/repository.sqlite"
    assert (settings.lock_timeout, settings.executor, settings.hooks) == (timedelta(minutes=10), "local", {})
    assert settings.audit_columns["valid_to"] == "_valid_to"


def test_a_home_whose_name_looks_like_a_url_escape(tmp_path):
    settings = read_settings(home := tmp_path / "50%20 off")
    assert make_url(settings.repository).database == (home / ".mfd/repository.sqlite").as_posix()
    assert settings.warehouse.removeprefix("duckdb:///") == (home / "warehouse.duckdb").as_posix()


def test_connections_hooks_and_audit_columns(tmp_path):
    text = """
        connections.drop.url = "inbox"
        connections.lake = { url = "az://lake", options = { account_name = "acme" }, active = false }
        connections.erp.url = "postgres://db/erp"
        audit_columns.row_hash = "DWhash"
        hooks.after = ["notify", "$${HOME}"]
    """
    settings = settings_of(tmp_path, text)
    assert [(c.kind, c.url, c.active) for c in settings.connections.values()] == [
        ("folder", str(tmp_path / "inbox"), True),
        ("object_store", "az://lake", False),
        ("database", "postgresql://db/erp", True),
    ]
    assert (settings.audit_columns["row_hash"], settings.hooks) == ("DWhash", {"after": ("notify", "${HOME}")})


def test_variables_come_from_the_environment_and_then_from_dotenv(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("MFD_CORES=3\nMFD_WAIT=1s\nMFD_WORD='p@ss/w%41rd:#'\n", encoding="utf-8-sig")
    monkeypatch.setenv("MFD_WAIT", "2h")
    text = 'parallel = "${MFD_CORES}"\nlock_timeout = "${MFD_WAIT}"\nwarehouse = "postgresql://u:${MFD_WORD}@db/dw"'
    settings = settings_of(tmp_path, text)
    assert (settings.parallel, settings.lock_timeout) == (3, timedelta(hours=2))
    assert (make_url(settings.warehouse).password, make_url(settings.warehouse).host) == ("p@ss/w%41rd:#", "db")
    assert redact("bad password p@ss/w%41rd:#!", settings) == "bad password ***!"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('# ours\nschedule = "0 25 * * *"', 2, "cron"),
        ('schedule = "0 0 2 * * *"', 1, "cron"),
        ("parallel = 0", 1, "1 or more"),
        ("lock_timeout = 600", 1, "90s"),
        ('warehouse = "mysql://db/dw"', 1, "DuckDB, PostgreSQL or SQL Server"),
        ('warehouse = "duckdb:///:memory:"', 1, "names no file"),
        ('repository = "meta.db"', 1, "not a database URL"),
        ('[connections.a]\nurl = "a"\n[connections.b]\nurl = "${MFD_UNSET}"', 4, "${MFD_UNSET} is not set"),
        ('[connections.a]\nurl = "a"\noption = {}', 3, "'options'?"),
        ("[connections.a]\nactive = true", 1, "no url"),
        ('[connections.a]\nurl = "gs://bucket"', 2, "gs:// is not supported"),
        ('[connections.Warehouse]\nurl = "a"', 1, "taken"),
        ('[audit_columns]\nrowhash = "h"', 2, "'row_hash'?"),
        ('[audit_columns]\nrow_hash = "_INSERTED"', 2, "another audit column"),
        ('[hooks]\nafter = "python alert.py"', 2, "as a list"),
        ("\nwarehouse = duckdb:///a", 2, "not TOML"),
        ('executor = "celery"\n' + SHARED.replace("warehouse", "#"), 1, "DuckDB warehouse"),
        ('executor = "celery"\n' + SHARED.replace("repository", "#"), 1, "SQLite"),
        ('executor = "celery"\n' + SHARED.replace("broker", "#"), 1, "broker"),
    ],
)
def test_faults(tmp_path, text, line, words):
    assert_one(problems_of(tmp_path, datasets=[FEED], settings=text), f"settings.toml:{line}", words)


def test_celery_on_shared_servers(tmp_path):
    assert settings_of(tmp_path, 'executor = "Celery"\nschedule = "*/5 2 * * mon-fri"\n' + SHARED).executor == "celery"


@pytest.mark.parametrize(
    "text",
    [
        f'warehouse = "mysql://u:{SECRET}@db/dw"',
        f'warehouse = "postgresql://u:{SECRET}@db/dw',
        f'warehouse = ["postgresql://u:{SECRET}@db/dw"]',
        f'[connections.a]\nurl = "postgresql:/u:{SECRET}@db"',
        f'[connections.a]\nurl = "Server=db;Pwd={SECRET}"',
        f'[connections.a]\nurl = "a"\npassword = "{SECRET}"',
        f'[connections.a]\nurl = "a"\noptions = "{SECRET}"',
        f'[connections.a]\nurl = "${{WORD:{SECRET}}}"',
        f'[connections]\na = "postgresql://u:{SECRET}@db"',
        f'executor = "redis://:{SECRET}@queue"',
        *(f'{name} = "${{MFD_WORD}}"' for name in ("parallel", "schedule", "lock_timeout", "executor", "repository")),
    ],
)
def test_no_problem_shows_a_secret(tmp_path, monkeypatch, text):
    monkeypatch.setenv("MFD_WORD", SECRET)
    with pytest.raises(MetadataError) as raised:
        settings_of(tmp_path, text)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "safe"),
    [
        (f"postgresql://u:{SECRET}@db:5432/erp?sslmode=require", "postgresql://u:***@db:5432/erp?sslmode=require"),
        (f"redis://:{SECRET}@queue/0", "redis://:***@queue/0"),
        (f"mysql://u@corp:a/b@{SECRET}@db/erp", "mysql://u@corp:***@db/erp"),
        (f"postgresql://db/erp?password={SECRET}&user=u", "postgresql://db/erp?password=***&user=u"),
        (f"az://lake?sv=1&sig={SECRET}", "az://lake?sv=1&sig=***"),
        (f"mssql+pyodbc:///?odbc_connect=UID%3Du%3BPWD%3D{SECRET}", "mssql+pyodbc:///?odbc_connect=***"),
    ],
)
def test_urls_are_masked_and_their_secrets_redacted(tmp_path, url, safe):
    settings = settings_of(tmp_path, f'[connections.a]\nurl = "{url}"')
    assert safe_url(url) == safe
    assert SECRET not in redact(f"refused: {url} {make_url(url).password or SECRET}", settings.connections["a"]) + repr(
        settings
    )


@pytest.mark.parametrize(
    "url", ["abfss://lake@acme.dfs.core.windows.net/a", "postgresql://u@db:5432/erp", "sqlite:///C:/a@b/x"]
)
def test_a_url_without_a_secret_stays(url):
    assert safe_url(url) == url


def test_credential_options(tmp_path):
    options = f'{{ account_name = "acme", account_key = "{SECRET}", connect_args = {{ password = "x" }} }}'
    settings = settings_of(tmp_path, f'[connections.a]\nurl = "az://lake"\noptions = {options}')
    expected = {"account_name": "acme", "account_key": "***", "connect_args": {"password": "***"}}
    assert public_options(settings.connections["a"].options) == expected
    assert redact(f"acme expects {SECRET}, not x", settings) == "acme expects ***, not ***"


@pytest.mark.parametrize(
    ("url", "value", "expected"),
    [
        ("${MFD_WORD:-postgresql://u:p%40@db/dev}", None, "postgresql://u:p%40@db/dev"),
        ("${MFD_WORD:-postgresql://u:p@db/dev}", "postgresql://v:q@db/prod", "postgresql://v:q@db/prod"),
        ("postgresql://${MFD_WORD:-u}:p@db/dw", "", "postgresql://u:p@db/dw"),
        ("postgresql://u:${MFD_WORD:-p@ss}@db:${MFD_PORT:-5433}/dw", None, "postgresql://u:p%40ss@db:5433/dw"),
        ("postgresql://u:p@db/dw${MFD_WORD:-}", None, "postgresql://u:p@db/dw"),
    ],
)
def test_a_variable_that_is_unset_or_empty_takes_its_default(tmp_path, monkeypatch, url, value, expected):
    if value is not None:
        monkeypatch.setenv("MFD_WORD", value)
    assert settings_of(tmp_path, f'warehouse = "{url}"').warehouse.replace("+psycopg", "") == expected
