"""A running web server, through its GraphQL API."""

import json
from urllib.request import ProxyHandler, Request, build_opener

from tests.orchestration.homes import WAIT_SECONDS, eventually, listens

LOCATION = {"repositoryLocationName": "metaflow_dagster.definitions", "repositoryName": "__repository__"}
SENSOR = {**LOCATION, "sensorName": "mfd_sensor"}


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def wait(self):
        eventually(lambda: listens(self.port), "the web server")

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=WAIT_SECONDS) as response:
            return json.load(response)["data"]

    def assets(self):
        return {"/".join(node["assetKey"]["path"]) for node in self.ask("{assetNodes{assetKey{path}}}")["assetNodes"]}

    def runs(self):
        return self.ask("{runsOrError{... on Runs{results{id status jobName}}}}")["runsOrError"]["results"]

    def is_idle(self):
        return all(run["status"] in ("SUCCESS", "FAILURE") for run in self.runs())

    def turn_sensor(self, on):
        if on:
            return self.ask("mutation($s:SensorSelector!){resetSensor(sensorSelector:$s){__typename}}", s=SENSOR)
        found = self.ask("query($s:SensorSelector!){sensorOrError(sensorSelector:$s){... on Sensor{id}}}", s=SENSOR)
        return self.ask("mutation($id:String){stopSensor(id:$id){__typename}}", id=found["sensorOrError"]["id"])

    def launch(self, job, config=None, partition=None, table=None):
        """Starts a run, and gives its id."""
        selector = {**LOCATION, "jobName": job, "assetSelection": table and [{"path": table.split(".")}]}
        tags = [{"key": "dagster/partition", "value": partition}] if partition else []
        parameters = {"selector": selector, "runConfigData": config or {}, "executionMetadata": {"tags": tags}}
        query = "mutation($p:ExecutionParams!){launchRun(executionParams:$p){... on LaunchRunSuccess{run{id}}}}"
        return self.ask(query, p=parameters)["launchRun"]["run"]["id"]

    def outcome(self, run_id):
        """Waits for the run to end."""

        def ended():
            return next(
                run["status"] in ("SUCCESS", "FAILURE") and run["status"] for run in self.runs() if run["id"] == run_id
            )

        return eventually(ended, "the run to end")
