"""Scratch containers on Azurite and buckets on moto, as connections with explicit endpoints and keys."""

import base64
import hmac
import uuid
from email.utils import formatdate
from urllib.request import Request, urlopen

from metaflow_dagster.metadata.specs import ConnectionSpec
from tests.servers import server

# The account that every Azurite has; its key is published.
AZURITE_ACCOUNT = "devstoreaccount1"
AZURITE_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


def new_container():
    endpoint, name = server("azurite"), uuid.uuid4().hex
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    resource = f"/{AZURITE_ACCOUNT}/{AZURITE_ACCOUNT}/{name}\nrestype:container"
    signed = "PUT" + "\n" * 12 + "".join(f"{header}:{value}\n" for header, value in headers.items()) + resource
    signature = base64.b64encode(hmac.digest(base64.b64decode(AZURITE_KEY), signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {AZURITE_ACCOUNT}:{signature}"
    urlopen(Request(f"{endpoint}/{name}?restype=container", headers=headers, method="PUT")).close()
    options = {"account_name": AZURITE_ACCOUNT, "account_key": AZURITE_KEY, "endpoint": endpoint}
    return ConnectionSpec("lake", "object_store", f"az://{name}", options)


def new_bucket():
    endpoint, name = server("s3"), uuid.uuid4().hex
    urlopen(Request(f"{endpoint}/{name}", method="PUT")).close()
    keys = {"access_key_id": "loader-id", "secret_access_key": "s3cr3t-word"}
    return ConnectionSpec("lake", "object_store", f"s3://{name}", {"endpoint": endpoint, "region": "us-east-1", **keys})
