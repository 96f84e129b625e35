"""training.py FILE: saves a transformer's bfloat16 weights after two neighbouring AdamW steps."""

import sys

import torch

WIDTH, LAYERS, TOKENS, VOCABULARY = 2048, 5, 32, 4608  # 516 MiB
STEPS = 8  # AdamW's first steps are larger than its later ones


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(4))
        self.up = torch.nn.Linear(WIDTH, 4 * WIDTH, False)
        self.down = torch.nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x):
        y = self.norm(x)
        x = x + self.o((self.q(y) @ self.k(y).T / WIDTH**0.5).softmax(-1) @ self.v(y))
        return x + self.down(self.up(self.norm(x)).relu())


def transformer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        *(Block() for _ in range(LAYERS)),
        torch.nn.Linear(WIDTH, VOCABULARY, False),
    )
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.02)
    return model


def train():
    model, saved = transformer(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, (TOKENS + 1,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
        optimizer.step()
        if step >= STEPS - 2:
            saved.append({key: each.bfloat16() for key, each in model.state_dict().items()})
    return saved


if __name__ == "__main__":
    torch.save(train(), sys.argv[1])
