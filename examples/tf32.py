"""A model misses its golden values on a new GPU. Is that TF32, or a bug of the same size?

TF32 is emulated here on the CPU, by rounding each product's operands to 10 fraction bits.
"""

import torch
from emulation import EmulatedTF32
from showing import show_assert_close

import closecall


class Model(torch.nn.Module):
    def __init__(self, width=128, layers=4, words=1000):
        super().__init__()
        self.embedding = torch.nn.Embedding(words, width)
        self.layers = torch.nn.Sequential(
            *(
                torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
                for _ in range(layers)
            )
        )
        self.head = torch.nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


torch.manual_seed(0)
model, tokens = Model().requires_grad_(False), torch.randint(1000, (1, 32))
with EmulatedTF32():
    logits = model(tokens)

show_assert_close(logits, model(tokens), rtol=1e-4, atol=1e-4)
print(closecall.judge(logits, model, tokens))
print("\nWith TF32 declared:")
print(closecall.judge(logits, model, tokens, precision="tf32"))
