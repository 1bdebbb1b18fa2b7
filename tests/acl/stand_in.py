"""Stands in for a benchmark program of ACL, by replaying the recorded run with the most arguments in common.

`settings.json` in its folder says which release to play and which cells misbehave. Calls go to `calls.log`.
"""

import json
import os
import signal
import sys
import time

with open("settings.json") as file:
    settings = json.load(file)
name = os.path.basename(sys.argv[0])
options = dict(argument.split("=", 1) for argument in sys.argv[1:])
words = options["--example_args"].split(",")
with open("calls.log", "a") as log:
    print(os.getpid(), name, options["--example_args"], file=log)


def recorded(folder):
    for parent, _, names in os.walk(os.path.join(settings["recordings"], folder)):
        for found in sorted(names):
            with open(os.path.join(parent, found)) as file:
                yield json.load(file)


def in_common(run):
    theirs = run["CommandLine"].split()[1].split("=", 1)[1].split(",")
    return sum(ours == word for ours, word in zip(words, theirs, strict=False))


for word in words:
    if word.startswith(tuple(settings["unknown"])):
        print(f"WARNING: Skipping unknown option '{word}'!", file=sys.stderr)
fault = next((fault for part, fault in settings["faults"].items() if part in options["--example_args"]), None)
if os.path.exists("broken"):
    sys.exit("Failed to create OpenCL context")
if fault == "break":
    open("broken", "w").close()
if fault in ("crash", "break"):
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "drop always" or (fault == "drop" and not os.path.exists("dropped")):
    open("dropped", "w").close()
    with open(settings["links"]) as file:
        for pid in file.readlines()[-1].split():
            os.kill(int(pid), signal.SIGKILL)
    time.sleep(60)
if fault == "hang":
    time.sleep(60)

if fault in ("rejected", "no_kernel"):
    (run,) = recorded(f"invalid/{fault}")
else:
    runs = recorded("lowp" if "lowp" in name else "results")
    run = max((run for run in runs if f"Examples/{name}" in run["tests"]), key=in_common)
run["Version"] = f"arm_compute_version={settings['version']} Build options: {{}}"
with open(options["--json-file"], "w") as file:
    json.dump(run, file)
sys.exit(fault == "no_kernel")
