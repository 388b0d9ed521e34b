"""Runs the engine's `tool_call` example with one adapter, and checks the structure of what came back."""

import argparse
import json
import os
import socket
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("example", "provider", "base_url", "model"):
        parser.add_argument(name)
    parser.add_argument("--thinks", action="store_true", help="the first answer must have reasoning")
    parser.add_argument("--counts", action="store_true", help="the server must have counted the tokens")
    args = parser.parse_args()

    command = [args.example, args.provider, args.base_url, args.model]
    # A loopback server is reached directly, so a proxy that refuses every connection must make no difference.
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)

    def expect(holds: object, what: str) -> None:
        if not holds:
            sys.exit(f"{args.provider}: expected {what}\n{done.stderr}")

    expect(done.returncode == 0 and len(done.stderr.splitlines()) == 2, "two model calls")
    first, second = map(json.loads, done.stderr.splitlines())
    expect(first["stop"] == "toolUse", "a tool call")
    call = first["message"]["calls"][0]
    expect(call["name"] == "shell" and "fault" not in call, "a call of shell that can run")
    expect("echo" in json.loads(call["arguments"])["code"], "the command in its arguments")
    text = second["message"]["text"]
    expect(second["deltas"] > 1 and text.strip(), "text in several deltas")
    expect(done.stdout == first["message"]["text"] + text + "\n", "the deltas to add up to the text")
    expect(first["message"].get("thinking") or not args.thinks, "reasoning")
    expect(not any(answer["bill"]["usage"]["estimated"] for answer in (first, second)) or not args.counts, "usage")
    print(f"{args.provider}: shell {call['arguments']}, then {second['deltas']} deltas: {text!r}")


if __name__ == "__main__":
    main()
