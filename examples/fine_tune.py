"""Fine-tunes a chat model on a streamed file, through a kill, and then asks it a question.

    python fine_tune.py CHATS.jsonl CHECKPOINT_DIR QUESTION [STEPS] [MODEL]

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}. Run it again with
more steps, and it goes on where it was. It needs transformers and datasets.
"""

import sys

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

from monarch import testing
from monarch.actor import this_host
from monarch.parallel import parallelize
from monarch.rdma import WeightStore

path, folder, question = sys.argv[1:4]
steps = int(sys.argv[4]) if sys.argv[4:] else 20
name = sys.argv[5] if sys.argv[5:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)


def build_model() -> torch.nn.Module:
    # With a cache, the chats that are packed into one row would attend to each other.
    options = {"dtype": torch.float32, "use_cache": False}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).train()


def pack(chats: list[dict]) -> dict[str, torch.Tensor]:
    encoded = [tokenizer.apply_chat_template(chat["messages"]) for chat in chats]
    return transformers.DataCollatorWithFlattening()(encoded)


chats = datasets.load_dataset("json", data_files=path, split="train", streaming=True)
with parallelize(
    build_model, this_host(), per_host={"procs": 2},
    data=DataLoader(chats.skip(8).shuffle(seed=0), batch_size=4, collate_fn=pack),
    optimizer=lambda params: torch.optim.AdamW(params, lr=1e-4), clip=1.0,
    checkpoint_dir=folder, checkpoint_every=10, keep=1,
) as trainer:  # fmt: skip
    records = trainer.fit(
        steps, evaluate=DataLoader(chats.take(8), batch_size=4, collate_fn=pack), evaluate_every=10,
        callbacks=[lambda record: record.step == 12 and testing.kill(trainer.procs()[0])],
    ).get()  # fmt: skip
    trainer.publish(store := WeightStore()).get()
print("Held-out losses:", [round(each.eval_loss, 4) for each in records if each.eval_loss])

store.pull(model := build_model().eval()).get()
chat = [{"role": "user", "content": question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
reply = model.generate(**prompt, max_new_tokens=24, use_cache=True)[0, prompt.input_ids.shape[1] :]
print(tokenizer.decode(reply, skip_special_tokens=True))
