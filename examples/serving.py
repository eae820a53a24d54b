"""Serves a Llama over HTTP from replicas that are each split over two procs.

    python serving.py --port 8000 [--model NAME]
    curl -N localhost:8000/generate -d '{"prompt": "Hello", "tokens": 32}'
    curl localhost:8000/weights -d '{"model": "FOLDER"}'

Requests are decoded together, and their tokens are streamed as lines of JSON. New weights load
beside the old ones. If a replica dies, another goes on from the tokens that were already sent.
It listens on loopback, and has no authentication. It needs transformers and aiohttp.
"""

import argparse
import asyncio
import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from aiohttp import web
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    Port,
    Restart,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from monarch.rdma import WeightStore
from monarch.spmd import setup_torch_elastic_env

REPLICAS, SHARDS = 2, 2
BATCH_MAX, LENGTH_MAX, TRIES = 32, 512, 8
ROUND = 8  # after so many tokens, new requests join the batch
PRELOAD = ["torch", "transformers.models.llama.modeling_llama", "monarch.distributed"]
SPLITS = {f"self_attn.{n}_proj": ColwiseParallel for n in "qkv"} | {
    "self_attn.o_proj": RowwiseParallel
}
SPLITS |= {
    "mlp.gate_proj": ColwiseParallel,
    "mlp.up_proj": ColwiseParallel,
    "mlp.down_proj": RowwiseParallel,
}


def load(name: str) -> Any:
    """ "tiny" has random weights, and bytes for tokens."""
    if name != "tiny":
        options = {"dtype": torch.float32, "output_loading_info": True}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        if report["missing_keys"]:
            raise ValueError(f"{name} lacks {report['missing_keys']}")
        return model.eval()
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=384, initializer_range=0.5, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def architecture_of(model: Any) -> dict[str, Any]:
    incidental = "_name_or_path", "architectures", "dtype", "transformers_version"
    return {key: value for key, value in model.config.to_dict().items() if key not in incidental}


class Shard(Actor):
    """Its part of two copies of the model: one that serves, and one for the next weights."""

    def __init__(self, config: Any, store: WeightStore) -> None:
        import monarch.distributed  # noqa: F401

        torch.set_num_threads(1)
        torch.distributed.init_process_group("monarch")
        mesh = init_device_mesh("cpu", (SHARDS,))
        self.serving, self.spare = (
            transformers.AutoModelForCausalLM.from_config(config).eval() for _ in "12"
        )
        for layer in *self.serving.model.layers, *self.spare.model.layers:
            parallelize_module(layer, mesh, {name: split() for name, split in SPLITS.items()})
        self.store = store

    @concurrent_endpoint
    async def load_spare(self, min_version: int) -> int:
        return await self.store.pull(self.spare, min_version)

    @endpoint
    async def swap(self) -> None:
        self.serving, self.spare = self.spare, self.serving

    @endpoint
    async def decode(self, texts: list[list[int]], count: int) -> list[list[int]]:
        width, cache, chosen = max(map(len, texts)), None, []
        new = torch.tensor([[0] * (width - len(text)) + text for text in texts])
        mask = torch.tensor([[0] * (width - len(text)) + [1] * len(text) for text in texts])
        with torch.no_grad():
            for _ in range(count):
                places = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
                output = self.serving(new, mask, places, cache, logits_to_keep=1)
                cache, new = output.past_key_values, output.logits.argmax(-1)
                mask = torch.cat([mask, torch.ones_like(new)], 1)
                chosen.append(new)
        return torch.cat(chosen, 1).tolist()


@dataclass
class Request:
    tokens: list[int]
    left: int
    port: Port[tuple[int, int]]
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Replica(Actor):
    """Batches requests for its shards, which it owns and replaces."""

    def __init__(self, config: Any, store: WeightStore) -> None:
        self.config, self.store = config, store
        self.requests: list[Request] = []
        self.has_work = asyncio.Event()
        self.task = asyncio.ensure_future(self._live())

    @concurrent_endpoint
    async def generate(self, tokens: list[int], count: int, port: Port[tuple[int, int]]) -> None:
        """Sends each token with the version of the weights that chose it."""
        port.return_undeliverable = False
        self.requests.append(request := Request(tokens, count, port))
        self.has_work.set()
        await request.done

    async def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # a call to the shards fails too

    async def _live(self) -> None:
        while True:
            procs = this_host().spawn_procs({"shards": SHARDS}, name="shards", preload=PRELOAD)
            try:
                await asyncio.to_thread(setup_torch_elastic_env, procs)
                await self._serve(procs.spawn("shards", Shard, self.config, self.store))
            except (ActorError, SupervisionError) as error:
                for request in (each for each in self.requests if not each.done.done()):
                    request.done.set_exception(error)
            await procs.stop()

    async def _serve(self, shards: Shard) -> None:
        version, loading = 0, shards.load_spare.call(1).as_asyncio()
        await loading
        while True:
            if loading.done():  # all shards of a model get the same version
                version = loading.result().values()[0]
                await shards.swap.call()
                loading = shards.load_spare.call(version + 1).as_asyncio()
                loading.add_done_callback(self._wake)
            self.requests = [each for each in self.requests if not each.done.done()]
            if not (batch := self.requests[:BATCH_MAX]):
                self.has_work.clear()
                await self.has_work.wait()
                continue
            count = min(ROUND, max(each.left for each in batch))
            answers = await shards.decode.call([each.tokens for each in batch], count)
            for request, new in zip(batch, answers.values()[0], strict=True):
                self._deliver(request, new, version)

    def _wake(self, loading: asyncio.Future[Any]) -> None:
        if not loading.cancelled():
            loading.exception()  # so that asyncio does not report it: `_serve` does
        self.has_work.set()

    def _deliver(self, request: Request, new: list[int], version: int) -> None:
        ends = self.config.eos_token_id
        for token in new[: request.left]:
            if token in (ends if isinstance(ends, list) else [ends]):
                request.left = 0
                break
            request.port.send((token, version))
            request.tokens.append(token)
            request.left -= 1
        if not (request.left or request.done.done()):
            request.done.set_result(None)


class Server:
    def __init__(self, name: str) -> None:
        self.store, model = WeightStore(), load(name)
        self.store.publish(model.state_dict()).get()
        tokenizers = transformers.ByT5Tokenizer, transformers.AutoTokenizer
        self.tokenizer = tokenizers[0]() if name == "tiny" else tokenizers[1].from_pretrained(name)
        procs = this_host().spawn_procs(
            {"replicas": REPLICAS}, name="replicas", preload=PRELOAD, restart=Restart()
        )
        self.replicas = procs.spawn("replicas", Replica, model.config, self.store)
        self.architecture = architecture_of(model)

    async def generate(self, request: web.Request) -> web.StreamResponse:
        try:
            asked = await request.json()
            tokens = self.tokenizer.encode("" + asked["prompt"], add_special_tokens=False)
            length = len(tokens) + int(asked.get("tokens", 32))
            if not 0 < len(tokens) < length <= LENGTH_MAX:
                raise ValueError(f"give a prompt, and ask for 1 to {LENGTH_MAX} tokens with it")
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise web.HTTPBadRequest(
                text=f'expected {{"prompt": ..., "tokens": ...}}: {error!r}'
            ) from None
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for _ in range(TRIES):
                with contextlib.suppress(ActorError, SupervisionError):
                    await self._stream(tokens, length, response)
                    return response
            await response.write(b'{"error": "every try has failed"}\n')
        return response

    async def _stream(self, tokens: list[int], length: int, response: web.StreamResponse) -> None:
        """Appends to `tokens` what it has sent."""
        port, receiver = Channel[Any].open()
        call = self.replicas.generate.choose(tokens, length - len(tokens), port)
        call.add_done_callback(lambda _: port.send(None))
        try:
            while len(tokens) < length:
                if (news := await receiver.recv()) is None:
                    return await call
                line = {
                    "token": news[0],
                    "text": self.tokenizer.decode(news[:1]),
                    "version": news[1],
                }
                await response.write(json.dumps(line).encode() + b"\n")
                tokens.append(news[0])
        finally:
            port.return_undeliverable = False
            call.cancel()

    async def publish(self, request: web.Request) -> web.Response:
        try:
            model = await asyncio.to_thread(load, (await request.json())["model"])
            if architecture_of(model) != self.architecture:
                raise ValueError("its configuration is not that of the model that is served")
        except Exception as error:
            raise web.HTTPBadRequest(text=f"that model cannot be loaded: {error!r}") from None
        version = await asyncio.to_thread(self.store.publish, model.state_dict())  # it copies
        return web.json_response({"version": await version})

    def application(self) -> web.Application:
        application = web.Application()
        application.add_routes(
            [web.post("/generate", self.generate), web.post("/weights", self.publish)]
        )
        return application


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves a Llama over HTTP.")
    parser.add_argument("--model", default="tiny", help="a Llama with an even number of key heads")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    web.run_app(Server(options.model).application(), host="127.0.0.1", port=options.port)
