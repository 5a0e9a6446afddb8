import pytest

from tests.log.shop import open_shop


@pytest.fixture
def shop():
    with open_shop() as shop:
        shop.run("create table part (id int primary key, town text)", "insert into part values (1, 'Ayr'), (2, 'Ely')")
        yield shop


@pytest.fixture
def followed(home, shop):
    """A home that has its first copy of the shop's parts."""
    shop.followed_by(home, "part")
    home.load()
    return home
