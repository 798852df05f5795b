"""Runs the functions of a module, or scripts, as lines of JSON order it."""

import importlib
import json
import sys
import traceback


def run_script(source):
    exec(compile(source, "<script>", "exec"), {"__name__": "__main__"})


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    functions = vars(importlib.import_module(sys.argv[1])) | {"run_script": run_script}
    for line in sys.stdin:
        name, args = json.loads(line)
        try:
            answer = {"result": functions[name](*args)}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
