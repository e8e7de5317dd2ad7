"""Fine-tunes a small pretrained encoder to tell praise from complaints. One line knows of unfuse.

pip install transformers
python examples/finetune.py [MODEL]    # a name on the Hugging Face Hub, or a folder
"""

import itertools
import random
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

THINGS = ["film", "meal", "hotel", "book", "concert", "service"]
# For each label, the words to train on and then those to test on.
WORDS = [
    (["awful", "boring", "terrible", "disappointing", "bad", "dreadful"], ["horrible", "poor", "dull"]),
    (["great", "wonderful", "excellent", "delightful", "good", "lovely"], ["superb", "fantastic", "brilliant"]),
]
BATCH, LENGTH, EPOCHS = 12, 10, 4


def reviews(split: int) -> list[tuple[str, int]]:
    pairs = itertools.product(THINGS, enumerate(WORDS))
    return [(f"The {thing} was {word}.", label) for thing, (label, words) in pairs for word in words[split]]


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    model = torch.compile(model, backend="unfuse")
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def encoded(examples: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*examples, strict=True)
        tokens = tokenizer(list(texts), padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    training = reviews(0)
    model.train()
    for epoch in range(EPOCHS):
        random.shuffle(training)
        for start in range(0, len(training), BATCH):
            optimiser.zero_grad()
            loss = model(**encoded(training[start : start + BATCH])).loss
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    model.eval()
    unseen = encoded(reviews(1))
    with torch.no_grad():
        right = model(**unseen).logits.argmax(1) == unseen["labels"]
    print(f"{right.sum()} of {len(right)} reviews with new words are classified correctly")


if __name__ == "__main__":
    main()
