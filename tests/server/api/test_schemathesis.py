"""No request that schemathesis makes from our OpenAPI document gets a 5xx."""

import subprocess

from tests.servers import BIN, threaded_server


def test_no_5xx(tiny, tmp_path, is_long):
    # Any model name passes, so that random requests get past that check.
    with threaded_server(tiny, {"skip_model_name_validation": True}, max_model_len=128) as client:
        command = [BIN / "schemathesis", "run", f"http://127.0.0.1:{client.port}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--generation-deterministic"]
        command += ["--phases", "coverage,fuzzing" if is_long else "fuzzing"]
        command += ["--max-examples", "500" if is_long else "10", "--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)
        client.complete(prompt="a", max_tokens=1)
