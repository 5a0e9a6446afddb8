"""Finds the real servers that some tests need."""

import os

import pytest


def server(name):
    """The address in MFD_TEST_<NAME>. Without it the test is skipped, or fails under CI=true."""
    variable = f"MFD_TEST_{name.upper()}"
    if address := os.environ.get(variable):
        return address
    reason = f"{variable} is not set; .ci/run starts this server"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def through_pgbouncer(url):
    """The URL of the same PostgreSQL database, behind the pooler."""
    return f"{server('pgbouncer').rpartition('/')[0]}/{url.rpartition('/')[2]}"
