"""Runs in Gym's own Python: its collector, as a library. Arguments: the head's port, and its config."""

import asyncio
import json
import os
import sys
import urllib.request

import yaml

port, settings = int(sys.argv[1]), json.loads(sys.argv[2])
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with direct.open(f"http://127.0.0.1:{port}/global_config_dict_yaml") as reply:
    config = yaml.safe_load(json.load(reply)) | {"head_server": {"host": "127.0.0.1", "port": port}}
os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps(config)

from nemo_gym.rollout_collection import RolloutCollectionConfig, RolloutCollectionHelper  # noqa: E402

wanted = RolloutCollectionConfig(disable_health_check=True, **settings)
asyncio.run(RolloutCollectionHelper().run_from_config(wanted))
