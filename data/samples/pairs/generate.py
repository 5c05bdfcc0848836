"""Writes the sample task: pairs of made-up sentences, labelled by whether they share a topic."""

import random
from pathlib import Path

TOPICS = {
    "cooking": (
        ["the chef", "a baker", "the cook", "our waiter"],
        ["tasted the soup", "sliced the onions", "baked fresh bread", "fried two eggs", "stirred the sauce"],
        ["in the kitchen", "for dinner", "beside the oven", "at the restaurant"],
    ),
    "music": (
        ["the singer", "a pianist", "the drummer", "our choir"],
        ["sang a new song", "tuned the guitar", "recorded an album", "played the violin", "hummed a melody"],
        ["at the concert", "with the band", "before the opera", "for the orchestra"],
    ),
    "sport": (
        ["the coach", "a striker", "the referee", "our team"],
        ["won the match", "scored a goal", "kicked the ball", "lost the final", "missed a penalty"],
        ["in the stadium", "during the tournament", "for the league", "after the game"],
    ),
    "travel": (
        ["the pilot", "a tourist", "the guide", "our driver"],
        ["booked a flight", "missed the train", "packed a suitcase", "lost a passport", "bought a ticket"],
        ["at the airport", "for the journey", "near the station", "before the cruise"],
    ),
    "garden": (
        ["the gardener", "a farmer", "the florist", "our neighbour"],
        ["planted roses", "watered the seeds", "cut the hedge", "pulled the weeds", "picked some apples"],
        ["in the orchard", "behind the shed", "beside the pond", "for the harvest"],
    ),
    "medicine": (
        ["the doctor", "a nurse", "the surgeon", "our dentist"],
        ["treated a wound", "gave an injection", "checked the pulse", "took an x-ray", "cured the fever"],
        ["at the hospital", "for the patient", "in the clinic", "after the operation"],
    ),
}
TIMES = ["", "yesterday", "on Monday", "last week", "this morning", "again", "in June"]
SIZES = {"train": 1600, "dev": 200, "test": 100}


def sentence(topic: str, rng: random.Random) -> str:
    text = " ".join([*(rng.choice(words) for words in TOPICS[topic]), rng.choice(TIMES)]).strip()
    return f"{text[0].upper()}{text[1:]}."


def main() -> None:
    rng = random.Random(0)
    split_of: dict[str, str] = {}  # No sentence occurs in two splits.
    for split, size in SIZES.items():
        lines = ["sentence1\tsentence2\tlabel"]
        while len(lines) <= size:
            first, other = rng.sample(sorted(TOPICS), 2)
            label = "same" if len(lines) % 2 else "different"
            texts = sentence(first, rng), sentence(first if label == "same" else other, rng)
            if all(split_of.get(text, split) == split for text in texts):
                split_of |= dict.fromkeys(texts, split)
                lines.append("\t".join([*texts, label]))
        Path(__file__).with_name(f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
