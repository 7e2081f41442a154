"""The bundled tiny decoder and its data in plain PyTorch, so that the lessons have nothing to hide."""

import functools
import json

import torch
from tokenizers import Tokenizer
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

import lorakit as lk

WEIGHTS = lk.bundled("tiny-decoder")
LORA = lk.LoRA(rank=8, alpha=16, exclude=["lm_head"])
TENSOR_PLAN = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise"),
    **dict.fromkeys(["o_proj", "down_proj"], "rowwise"),
}
_WIDTH, _HIDDEN, _HEAD, _BLOCKS, _VOCABULARY = 96, 192, 24, 3, 512
_START, _END, _PAD, _NO_LABEL = 0, 1, 2, -100


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(4)
        )

    def forward(self, x):
        # The number of heads is left open, because a rank of a tensor group has only some of them.
        layers = (self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (layer(x).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in layers)
        mixed = functional.scaled_dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


def _rotated(x):
    """Rotary position embedding: pairs of features turn by an angle that grows with the position."""
    speeds = 10_000 ** -torch.arange(0, 1, 2 / _HEAD, device=x.device)
    angles = torch.outer(torch.arange(x.shape[-2], device=x.device), speeds).repeat(1, 2)
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], dim=-1) * angles.sin().to(x.dtype)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(_WIDTH, _HIDDEN, bias=False)
        self.up_proj = nn.Linear(_WIDTH, _HIDDEN, bias=False)
        self.down_proj = nn.Linear(_HIDDEN, _WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.mlp = Attention(), MLP()
        self.input_layernorm = nn.RMSNorm(_WIDTH, eps=1e-6)
        self.post_attention_layernorm = nn.RMSNorm(_WIDTH, eps=1e-6)

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """A Llama of three blocks. Its parameters have the names that transformers gives them."""

    def __init__(self):
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.model.layers = nn.ModuleList(Block() for _ in range(_BLOCKS))
        self.model.norm = nn.RMSNorm(_WIDTH, eps=1e-6)
        self.lm_head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.model.embed_tokens(tokens)
        for block in self.model.layers:
            x = block(x)
        return self.lm_head(self.model.norm(x))


def build(layout=None, *, lora=LORA, precision=None):
    """The pretrained decoder with new adapters. With no `layout`, it knows nothing of other ranks."""
    with lk.empty_model():
        model = Decoder()
    if lora is not None:
        lk.inject(model, lora)
    if layout is not None:
        lk.parallelize(model, layout, precision=precision, device="cpu")
    lk.load_weights(model, WEIGHTS, device="cpu")  # The lessons' batches are on the CPU.
    return model


def trainable(model):
    """The parameters that train, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def dates(split="train"):
    """Sentences, each to be answered with its date. A slice such as `[:8]` is a batch of (tokens, labels)."""
    return _examples(f"task/{split}.jsonl")


def uneven_dates():
    """The same with some answers cut short, so that they differ in length as real ones do."""
    tokens, labels = dates().tensors
    lengths = 2 + 3 * (torch.arange(len(labels)) % 4)
    return TensorDataset(
        tokens, labels.masked_fill((labels != _NO_LABEL).cumsum(1) > lengths[:, None], _NO_LABEL)
    )


def word_problems():
    """Examples of uneven length, with no padding: a list of (tokens, labels)."""
    examples = []
    for row in map(json.loads, lk.bundled("word_problems.jsonl").read_text().splitlines()):
        asked, answered = _prompt(row["question"]), [*_encode(row["answer"]), _END]
        tokens, labels = asked + answered, [_NO_LABEL] * len(asked) + answered
        examples.append((torch.tensor(tokens[:-1]), torch.tensor(labels[1:])))
    return examples


def padded(examples):
    """A batch of (tokens, labels), in which every example is as long as the longest."""
    tokens, labels = zip(*examples, strict=True)
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return pad(tokens, padding_value=_PAD), pad(labels, padding_value=_NO_LABEL)


def summed_loss(model, batch):
    """The loss summed over the answers' tokens, and how many they are."""
    tokens, labels = batch
    total = functional.cross_entropy(model(tokens).float().flatten(0, 1), labels.flatten(), reduction="sum")
    return total, int((labels != _NO_LABEL).sum())


def loss(model, batch):
    """The mean loss of the answers' tokens."""
    total, count = summed_loss(model, batch)
    return total / count


@torch.no_grad()
def answer(model, prompt, most=12):
    """The model's greedy answer, of at most `most` tokens."""
    tokens, new = _prompt(prompt), []
    while len(new) < most and _END not in new:
        new.append(int(model(torch.tensor([tokens + new]))[0, -1].argmax()))
    return _tokenizer().decode(new)


@torch.no_grad()
def logprob(model, prompt, answer):
    """The log-probability of the whole answer. The model may also be transformers' Llama."""
    asked, answered = _prompt(prompt), [*_encode(answer), _END]
    output = model(torch.tensor([asked + answered[:-1]]))
    logits = getattr(output, "logits", output)[0, len(asked) - 1 :]
    return -functional.cross_entropy(logits, torch.tensor(answered), reduction="sum").item()


def train(layout, folder, *, steps=3, batch_size=8, precision=None):
    """The DDP lesson's loop, under any layout, recorded in `folder`. Call it on every rank."""
    model = build(layout, precision=precision)
    optimizer = torch.optim.AdamW(trainable(model).values(), lr=5e-3)
    with lk.record(folder, model, optimizer, steps=steps, every=steps, overwrite=True) as log:
        for batch in lk.loader(Subset(dates(), range(steps * batch_size)), layout, batch_size=batch_size):
            total, count = summed_loss(model, batch)
            total.backward()
            lk.sync_gradients(model, count=count)
            optimizer.step()
            optimizer.zero_grad()
            log(loss=total, count=count)


def traffic(folder):
    """Bytes in each kind of collective, in the last step of rank 0 of the run in `folder`."""
    spans = lk.Run(folder).timeline().data.query("rank == 0 and step == step.max()")
    kinds = ["all-gather", "reduce-scatter", "all-reduce"]
    return spans.groupby("kind")["bytes"].sum().reindex(kinds, fill_value=0)


def sent(folder, ranks=2):
    """What one rank sent of that `traffic`: all but its own share, and twice over in an all-reduce."""
    return traffic(folder) * [1, 1, 2] * (ranks - 1) / ranks


def rounded_to_4_bits(weight):
    """The values that a linear layer with this weight computes with after `lk.quantize`."""
    layer = nn.Sequential(nn.Linear(weight.shape[1], len(weight), bias=False))
    layer[0].weight.data = weight.detach().clone()
    lk.quantize(layer)
    return layer(torch.eye(weight.shape[1])).detach().T


def nf4_levels():
    """The sixteen values of NF4: all that is left of a ramp from -1 to 1."""
    return rounded_to_4_bits(torch.linspace(-1, 1, 64)[None]).unique()


@functools.cache
def _tokenizer():
    return Tokenizer.from_file(str(WEIGHTS / "tokenizer.json"))


def _encode(text):
    return _tokenizer().encode(text, add_special_tokens=False).ids


def _prompt(text):
    return [_START, *_encode(text + "\n")]


@functools.cache
def _examples(file):
    rows = [json.loads(line) for line in lk.bundled(file).read_text().splitlines()]
    pairs = [(_prompt(row["prompt"]), [*_encode(row["response"]), _END]) for row in rows]
    length = max(len(asked) + len(answered) for asked, answered in pairs)
    tokens, labels = [], []
    for asked, answered in pairs:
        padding = length - len(asked) - len(answered)
        # Each position is labelled with the token that follows it.
        tokens.append((asked + answered + [_PAD] * padding)[:-1])
        labels.append(([_NO_LABEL] * len(asked) + answered + [_NO_LABEL] * padding)[1:])
    return TensorDataset(torch.tensor(tokens), torch.tensor(labels))
