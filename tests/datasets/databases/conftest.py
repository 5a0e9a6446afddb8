import pytest

from tests.source_databases import KINDS, scratch_database


@pytest.fixture(params=KINDS)
def erp(request, tmp_path):
    with scratch_database(request.param, tmp_path) as database:
        yield database
