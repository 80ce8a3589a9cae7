"""A model with no weights, whose reply is a function of what it is sent. It needs no torch."""

import hashlib
import json

import numpy as np


class StandIn:
    """Takes EndpointHandler's place. `path` names the model; each `;` in a text starts a page."""

    def __init__(self, width=4):
        self.width, self.loads, self.items, self.on_item = width, 0, [], self._keep

    def _keep(self, item):
        self.items.append(item)

    def __call__(self, path, task=None):
        self.loads += 1
        return lambda body: [self._reply(item, path) for item in body["inputs"]]

    def _reply(self, item, model):
        self.on_item(item)
        if "audio" in item:
            return {"error": "This model cannot hear.", "unsupported": True}
        if "fail" in item.get("text", ""):
            return {"error": "It failed."}
        seed = hashlib.sha256(json.dumps([model, item], sort_keys=True).encode()).digest()
        pages = 1 + item.get("text", "").count(";")
        vectors = np.random.default_rng(list(seed)).standard_normal((pages, self.width), np.float32).tolist()
        reply = {"dimension": self.width, "fingerprint": model, "model_fingerprint": model, "usage": {"n": 1}}
        if item.get("per_page"):
            return reply | {"pages": [{"page": n, "embedding": each} for n, each in enumerate(vectors, 1)]}
        return reply | {"embedding": vectors[0]}
