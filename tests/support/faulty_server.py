"""A server process with short timeouts, whose model runner is a test double that injects faults on command."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from server_process import Server

FAULT_POSITION = 8  # a request's fault occurs in the step that reaches it


class FaultyServer(Server):
    def __init__(self, *arguments, client_timeout=3, step_timeout=120, max_open_files=0):
        self._fault_directory = tempfile.TemporaryDirectory()
        self._fault_path = Path(self._fault_directory.name) / "faults.json"
        self.set_faults()
        settings = json.dumps([str(self._fault_path), client_timeout, step_timeout, max_open_files])
        super().__init__(*arguments, command=[sys.executable, __file__], env={"FAULT_SETTINGS": settings})

    def set_faults(self, step_seconds=0.0, request_fault=None, route_fails=False):
        """Replace all faults.

        `step_seconds` delays every step, once per token of its longest output. `request_fault` applies to the requests
        that start from now on: "error" fails the request, "crash" raises on the engine thread, and "hang" blocks it.
        `route_fails` makes /info raise.
        """
        faults = {"step_seconds": step_seconds, "request_fault": request_fault, "route_fails": route_fails}
        temporary_path = self._fault_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(faults))
        temporary_path.replace(self._fault_path)

    def stop(self):
        super().stop()
        self._fault_directory.cleanup()


def install_test_doubles(fault_path, client_timeout, step_timeout, max_open_files):
    from clearhead_service import limits

    limits.CLIENT_TIMEOUT_SECONDS = client_timeout  # before other modules import it

    from clearhead_model.backends import registry
    from clearhead_service.engine import async_engine
    from clearhead_service.llm import AsyncLLM

    def read_faults():
        return json.loads(Path(fault_path).read_text())

    class FaultyRunner(registry.ModelRunner):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.request_faults = {}

        def update_requests(self, step):
            super().update_requests(step)
            self.step, self.faults = step, read_faults()
            self.request_faults |= {request.request_id: self.faults["request_fault"] for request in step.new_requests}

        def finish_step(self):
            pending = super().finish_step()
            time.sleep(self.faults["step_seconds"] * max(map(len, pending.output.token_ids.values()), default=1))
            for request in self.step.requests:
                match self.request_faults[request.request_id] if request.chunk.stop >= FAULT_POSITION else None:
                    case "error":
                        pending.output.errors[request.request_id] = RuntimeError("injected error in one request")
                    case "crash":
                        raise RuntimeError("injected error in the forward pass")
                    case "hang":
                        time.sleep(3600)
            return pending

    def get_info(llm, original=AsyncLLM.get_info):
        if read_faults()["route_fails"]:
            raise KeyError("injected error in a route")
        return original(llm)

    registry.ModelRunner, AsyncLLM.get_info, async_engine.STEP_TIMEOUT_SECONDS = FaultyRunner, get_info, step_timeout
    if max_open_files:
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))


if __name__ == "__main__":
    from clearhead_service.cli import main

    install_test_doubles(*json.loads(os.environ["FAULT_SETTINGS"]))
    main()
