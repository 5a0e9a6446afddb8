"""Lists S3 keys exactly as they are, for a prefix that obstore cannot list.

S3 allows keys such as `in//a.csv`. obstore has no path for one, and fails the whole listing that holds it.
"""

import os
from typing import TYPE_CHECKING, Any

import botocore.session  # type: ignore[import-untyped]
from botocore import UNSIGNED
from botocore.config import Config  # type: ignore[import-untyped]
from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
from obstore.store import S3Store

if TYPE_CHECKING:
    from obstore import ObjectMeta

_CONNECT_SECONDS, _READ_SECONDS = 15, 120


def list_keys(store: S3Store, folder: str, deep: bool) -> list["ObjectMeta"]:
    """Lists `folder`, which is empty or ends in a slash, with the store's own settings. Raises OSError."""
    root = f"{store.prefix}/" if store.prefix else ""
    request = {"Bucket": _setting(store, "bucket"), "Prefix": root + folder}
    request |= {} if deep else {"Delimiter": "/"}
    request |= {"RequestPayer": "requester"} if _is_on(store, "request_payer") else {}
    try:
        pages = list(_client(store).get_paginator("list_objects_v2").paginate(**request))
    except ClientError as error:  # its message may repeat a key or a signature
        raise OSError(error.response.get("Error", {}).get("Code", "refused")) from None
    except BotoCoreError as error:
        raise OSError(str(error)) from None
    return [
        {
            "path": each["Key"].removeprefix(root),
            "size": each["Size"],
            "last_modified": each["LastModified"],
            "e_tag": each.get("ETag"),
            "version": None,
        }
        for page in pages
        for each in page.get("Contents", ())
    ]


def _client(store: S3Store) -> Any:
    http: dict[str, Any] = dict(store.client_options or {})
    config = Config(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_READ_SECONDS,
        proxies=dict.fromkeys(("http", "https"), http["proxy_url"]) if "proxy_url" in http else None,
        signature_version=UNSIGNED if _is_on(store, "skip_signature") else None,
    )
    return botocore.session.Session().create_client(
        "s3",
        region_name=_setting(store, "region"),
        endpoint_url=_setting(store, "endpoint"),
        aws_access_key_id=_setting(store, "access_key_id"),
        aws_secret_access_key=_setting(store, "secret_access_key"),
        aws_session_token=_setting(store, "session_token"),
        config=config,
    )


def _setting(store: S3Store, name: str) -> str | None:
    """Gives a setting from the connection's options, or else from the variable in which obstore looks for it."""
    value = dict(store.config).get(name) or os.environ.get(f"AWS_{name.upper()}")
    return str(value) if value else None


def _is_on(store: S3Store, name: str) -> bool:
    return (_setting(store, name) or "").lower() in ("true", "1", "yes", "on")
