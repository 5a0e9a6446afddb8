"""Has Dagster load the definitions again once the catalog has changed."""

import dagster as dg
from dagster._core.remote_origin import GrpcServerCodeLocationOrigin

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.orchestration.sensing.changes import digest


def version(catalog: Catalog) -> str:
    return digest(catalog.fingerprint, list(catalog.tables))


class Reloader:
    """Does what the UI's Reload button does. The web server and the daemon then see a new code server, and ask it."""

    def __init__(self, loaded: str) -> None:
        self.loaded = loaded
        self._asked = loaded

    def reload(self, context: dg.SensorEvaluationContext, latest: str) -> bool:
        """Whether it was asked for now. A server that cannot reload, such as `dagster api grpc`, is asked once."""
        origin = context.code_location_origin
        if latest in (self.loaded, self._asked) or not isinstance(origin, GrpcServerCodeLocationOrigin):
            return False
        self._asked = latest
        origin.create_client().reload_code(timeout=context.instance.code_server_reload_timeout)
        return True
