import signal

import pytest

from tests.homes import ScratchHome, scratch_postgres

# A shell starts a background job with SIGINT ignored, and the processes that test Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def home(tmp_path):
    return ScratchHome(tmp_path)


@pytest.fixture(params=["duckdb", "postgres"])
def any_home(request, tmp_path):
    if request.param == "duckdb":
        yield ScratchHome(tmp_path)
    else:
        with scratch_postgres() as url:
            yield ScratchHome(tmp_path, url)
