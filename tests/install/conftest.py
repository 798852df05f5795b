import os

os.environ.pop("FERRY_TOKEN", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
