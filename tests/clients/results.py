"""Fails unless a load tool's results show 16 requests of 16 output tokens each, as scripts/clients asks for."""

import json
import sys
from pathlib import Path

tool, path = sys.argv[1:]
results = json.loads(Path(path).read_text())
if tool == "vllm":
    got = (results["completed"], results["total_output_tokens"])
else:
    requests = results["benchmarks"][0]["requests"]["successful"]
    got = (len(requests), sum(request["output_tokens"] for request in requests))
if got != (16, 16 * 16):
    sys.exit(f"{tool} completed {got[0]} requests with {got[1]} output tokens; see {path}")
