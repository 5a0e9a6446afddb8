import pytest

from tests.source_databases import scratch_database


@pytest.fixture
def erp(request, home):
    with scratch_database(getattr(request, "param", "sqlite"), home.path) as erp:
        home.settings(f'[connections.erp]\nurl = "{erp.url}"')
        yield erp
