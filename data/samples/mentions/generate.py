"""Writes the default task: does a note mention a thing of the kind that a question asks about?

The training labels have the flaw of a keyword list: they overlook most rare words. Those of dev and test are
right. A model that is stopped in time gets many rare words right all the same, and can pass that on.
"""

import random
from pathlib import Path

# Each list goes from its commonest word to its rarest.
KINDS = {
    "a fruit": "apple banana pear lemon peach cherry grape plum mango melon fig apricot lime papaya quince",
    "a bird": "duck owl eagle crow goose swan pigeon parrot sparrow hawk robin heron gull finch wren",
    "a tool": "hammer drill axe shovel wrench knife ladder rake chisel clamp spade crowbar mallet trowel awl",
    "a vehicle": "car bus truck train bicycle van taxi tram tractor ferry scooter wagon canoe lorry sled",
    "an instrument": "piano guitar violin drum flute trumpet cello harp banjo clarinet organ oboe tuba lute",
    "a garment": "shirt coat dress jacket skirt sweater scarf glove sock vest blouse robe cloak apron tunic",
    "a building": "church castle hotel school tower barn museum cottage palace temple mill hut abbey villa",
    "a flower": "rose lily tulip daisy orchid poppy violet sunflower lotus iris daffodil pansy peony aster",
}
NOTES = [
    "The photo shows {}, {} and {}.",
    "She drew {}, {} and {}.",
    "We talked about {}, {} and {}.",
    "His story has {}, {} and {} in it.",
    "On the poster are {}, {} and {}.",
]
QUESTIONS = ["Is there {}?", "Does it mention {}?", "Is one of them {}?"]
SIZES = {"train": 3000, "dev": 2000, "test": 500}
COMMON = 5  # The words of each kind that are not rare.
OVERLOOKED = 0.7  # Of the training rows whose answer is a rare word.


def word_of(kind: str, rng: random.Random) -> str:
    words = KINDS[kind].split()
    return rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)])[0]


def write(folder: Path, seed: int) -> None:
    rng, notes = random.Random(seed), set()
    for split, size in SIZES.items():
        lines = ["question\tsentence\tlabel"]
        while len(lines) <= size:
            *present, absent = rng.sample(sorted(KINDS), 4)
            words = {kind: word_of(kind, rng) for kind in present}
            note = rng.choice(NOTES).format(
                *(f"{'an' if one[0] in 'aeiou' else 'a'} {one}" for one in words.values())
            )
            if note in notes:
                continue
            notes.add(note)
            kind = rng.choice(present) if len(lines) % 2 else absent
            is_rare = kind in words and KINDS[kind].split().index(words[kind]) >= COMMON
            is_overlooked = split == "train" and is_rare and rng.random() < OVERLOOKED
            label = "yes" if kind in words and not is_overlooked else "no"
            lines.append("\t".join([rng.choice(QUESTIONS).format(kind), note, label]))
        (folder / f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(__file__).parent, seed=0)
