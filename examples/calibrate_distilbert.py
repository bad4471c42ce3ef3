"""Calibrate a Hugging Face sentiment model on short reviews, and serve it in a pipeline.

Needs calibrant[torch] and transformers; the first run downloads the model (268 MB). The reviews
are generated from templates to avoid downloading a dataset. Replace them with your held-out data.
"""

import random

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    pipeline,
)

from calibrant.torch import AutoScaler
from calibrant.torch.huggingface import CalibratedModel

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SUBJECTS = ["plot", "cast", "ending", "music", "script", "pace"]
ADJECTIVES = [["dull", "clumsy", "thin", "tiresome"], ["sharp", "moving", "clever", "lovely"]]
TEMPLATES = [  # (template, whether it negates the adjective)
    ("The {} is {}.", False),
    ("Few would deny that the {} is {}.", False),
    ("The {} is every bit as {} as they said.", False),
    ("I was told that the {} is {}. It is not.", True),
    ("Nobody could call the {} {}.", True),
    ("I expected the {} to be {}, and I was wrong.", True),
]


def generate_reviews():
    """Return shuffled (text, label) pairs; 1 is positive."""
    rows = [
        (template.format(subject, adjective), int(polarity != is_negated))
        for template, is_negated in TEMPLATES
        for subject in SUBJECTS
        for polarity, adjectives in enumerate(ADJECTIVES)
        for adjective in adjectives
    ]
    random.Random(0).shuffle(rows)
    return rows


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    rows = [{**tokenizer(text), "label": label} for text, label in generate_reviews()]
    collator = DataCollatorWithPadding(tokenizer)

    scaler = AutoScaler(model).fit(DataLoader(rows[:160], batch_size=32, collate_fn=collator))

    CalibratedModel(scaler).save_pretrained("calibrated")
    tokenizer.save_pretrained("calibrated")
    classifier = pipeline("text-classification", "calibrated", device="cpu")

    batch = collator(rows[160:])
    with torch.no_grad():
        loss_before = cross_entropy(model(**batch).logits, batch["labels"]).item()
        loss_after = cross_entropy(classifier.model(**batch).logits, batch["labels"]).item()
    print(
        f"Log loss on {len(rows) - 160} other reviews: "
        f"{loss_before:.3f} before, {loss_after:.3f} after"
    )
    print(classifier("Nobody could call the plot dull."))
    return loss_before, loss_after


if __name__ == "__main__":
    main()
