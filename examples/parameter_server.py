"""Workers fetch weights from a server, and hand it gradients, by one-sided transfers.

Messages carry only handles and turns. A buffer has no lock, so the turns are what keeps a reader
from seeing half an update: all workers finish a round before the server applies it.
"""

import torch

from monarch.actor import Actor, current_rank, endpoint, this_host
from monarch.rdma import RDMABuffer

FEATURES, WORKERS, ROUNDS = 1000, 3, 60
TRUTH = torch.linspace(-1, 1, FEATURES)


class Server(Actor):
    def __init__(self) -> None:
        self.weights = torch.zeros(FEATURES)
        self.gradients = torch.zeros(WORKERS, FEATURES)

    @endpoint
    def buffers(self) -> tuple[RDMABuffer, RDMABuffer]:
        return RDMABuffer(self.weights), RDMABuffer(self.gradients)

    @endpoint
    def update(self) -> float:
        self.weights -= 0.2 * self.gradients.mean(0)  # in place, so that the buffer shows it
        return (self.weights - TRUTH).abs().max().item()


class Worker(Actor):
    def __init__(self, weights: RDMABuffer, gradients: RDMABuffer) -> None:
        self.remote_weights, self.remote_gradients = weights, gradients
        self.weights = torch.empty(FEATURES, requires_grad=True)
        self.row = current_rank().rank
        torch.manual_seed(self.row)

    @endpoint
    def compute(self) -> None:
        self.remote_weights.read_into(self.weights).get()
        x = torch.randn(256, FEATURES)
        loss = torch.nn.functional.mse_loss(x @ self.weights, x @ TRUTH)
        [gradient] = torch.autograd.grad(loss, self.weights)
        self.remote_gradients.write_from(gradient, offset=self.row * gradient.nbytes).get()


def main() -> None:
    server = this_host().spawn_procs(name="server", preload=["torch"]).spawn("server", Server)
    procs = this_host().spawn_procs({"workers": WORKERS}, name="pool", preload=["torch"])
    workers = procs.spawn("workers", Worker, *server.buffers.call_one().get())
    for _ in range(ROUNDS):
        workers.compute.call().get()
        error = server.update.call_one().get()
    print(f"after {ROUNDS} rounds, no weight is off by more than {error:.1e}")


if __name__ == "__main__":
    main()
