"""A fake W&B server on the loopback address, which records every request."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, USER, GROUP_ENTITY, OPEN_ENTITY = "k" * 40, "me", "lab", "open-to-all"


class HttpError(Exception):
    """An HTTP status and a message."""


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.runs, self.views, self.deleted = [], {}, [], set()
        self.error_statuses = {}
        """The status with which to answer an operation, such as `UpsertBucket` or `file_stream`."""

    def get_environment(self, home):
        """Return a logged-in user's variables. As their proxy, the server also gets requests for any other host."""
        proxies = {
            name: self.url for scheme in ("http", "https") for name in (f"{scheme}_proxy", f"{scheme}_proxy".upper())
        }
        wandb_variables = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",
        }
        directories = {"NETRC": str(home / "netrc"), "WANDB_CONFIG_DIR": str(home), "WANDB_CACHE_DIR": str(home)}
        return proxies | dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1") | wandb_variables | directories

    def delete_runs(self):
        self.deleted |= {*self.runs}
        self.runs.clear()

    def get_history(self, run_id):
        return list(self.runs[run_id]["files"].get("wandb-history.jsonl", {}).values())

    def get_summary(self, run_id):
        return self.runs[run_id]["files"]["wandb-summary.json"][0]

    def get_config(self, run_id):
        return {key: entry["value"] for key, entry in json.loads(self.runs[run_id]["config"]).items()}

    def handle_operation(self, operation, path, body):
        if status := self.error_statuses.get(operation):
            raise HttpError(status, "rate limit exceeded" if status == 429 else "not allowed")
        if operation == "file_stream":
            run = self.runs[path.split("/")[-2]]
            for name, chunk in body.get("files", {}).items():
                lines = run["files"].setdefault(name, {})
                lines.update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            run["exitcode"] = body.get("exitcode", run.get("exitcode"))
            return {"exitcode": None, "limits": {}}
        if not isinstance(body, dict):
            return {}
        return {"data": getattr(self, f"_handle_{operation}", lambda **_: {})(**body.get("variables") or {})}

    def _handle_Viewer(self):
        teams = {"edges": [{"node": {"name": name}} for name in (USER, GROUP_ENTITY)]}
        return {"viewer": {"id": "1", "entity": USER, "username": USER, "flags": "{}", "teams": teams}}

    def _handle_GetViewer(self):
        unset = dict.fromkeys(["email", "admin", "deletedAt", "apiKeys"])
        return {"viewer": self._handle_Viewer()["viewer"] | unset | {"name": USER}}

    def _handle_GetProject(self, name, entity):
        project = {"__typename": "Project", "id": "1", "name": name, "entityName": entity, "isBenchmark": False}
        return {"project": project | {"createdAt": "2025-01-01", "user": None} if entity == OPEN_ENTITY else None}

    def _handle_RunResumeStatus(self, name, **_):
        if not (run := self.runs.get(name)):
            return {"model": None}
        history = self.get_history(name)
        summary = json.dumps(run["files"].get("wandb-summary.json", {}).get(0, {}))
        bucket = {"id": name, "name": name, "config": run["config"], "summaryMetrics": summary, "eventsTail": "[]"}
        bucket |= {"historyLineCount": len(history), "historyTail": json.dumps([*map(json.dumps, history[-1:])])}
        return {"model": {"bucket": bucket | {"logLineCount": 0, "eventsLineCount": 0, "wandbConfig": '{"t": {}}'}}}

    def _handle_UpsertBucket(self, **variables):
        name, entity = variables.get("name") or variables["id"], variables.get("entity") or USER
        if entity not in (USER, GROUP_ENTITY, OPEN_ENTITY):
            raise HttpError(404, f"entity {entity} not found during upsertBucket")
        if name in self.deleted:
            raise HttpError(409, f"run {name} was previously created and deleted; try a new run id")
        run = self.runs.setdefault(name, {"files": {}, "entity": entity})
        run |= {key: value for key, value in variables.items() if value}
        project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": run["entity"]}}
        bucket = {"id": name, "name": name, "displayName": run["displayName"], "config": "{}", "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def _handle_CreateRunFiles(self, run, files, **_):
        urls = [{"name": name, "uploadUrl": f"{self.url}/upload/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": urls}}

    def _handle_UpsertView2(self, **variables):
        self.views.append(variables)
        return {"upsertView": {"view": {"id": "1", "name": variables["name"]}, "inserted": True}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw).decode(
            errors="replace"
        )
        body = json.loads(text) if self.path.endswith(("/graphql", "/file_stream")) else text
        if self.path == "/graphql":
            operation = re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        else:
            operation = "upload" if self.command == "PUT" else self.path.rpartition("/")[2]
        self.server.requests.append({"operation": operation, "path": self.path, "body": body, **self.headers})
        try:
            status, response = 200, self.server.handle_operation(operation, self.path, body)
        except HttpError as error:
            status, response = error.args[0], {"errors": [{"message": error.args[1]}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_PUT = do_GET = do_CONNECT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def run_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
