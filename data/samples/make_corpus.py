"""Writes corpus/villages.txt: invented village chronicles, regular enough for a tiny model to learn.

A trade decides its tools, goods and workplace, and a document keeps to one person, village and season.
That gives both the masked tokens and the next sentence something to be predicted from.
"""

from pathlib import Path
from random import Random

DOCUMENTS = 300
PEOPLE = [(name, "she", "her") for name in ("Anna", "Clara", "Maria", "Helen", "Rosa", "Ingrid")] + [
    (name, "he", "his") for name in ("Peter", "Thomas", "Oscar", "Martin", "Hugo", "Samuel")
]
VILLAGES = {
    "Millbrook": "beside the river",
    "Stonegate": "below the mountain",
    "Oakfield": "near the forest",
    "Saltby": "on the coast",
    "Redmere": "by the lake",
}
SEASONS = {
    "spring": "soft rain fell on the fields",
    "summer": "the hot sun dried the roads",
    "autumn": "brown leaves covered the paths",
    "winter": "deep snow lay on the roofs",
}
TRADES = [
    ("baker", "bakery", "bakes", "fresh bread", "white flour", "stone oven"),
    ("smith", "forge", "shapes", "strong nails", "black iron", "heavy hammer"),
    ("weaver", "mill", "weaves", "warm blankets", "grey wool", "wooden loom"),
    ("potter", "studio", "forms", "round bowls", "wet clay", "spinning wheel"),
    ("carpenter", "workshop", "builds", "long tables", "dry timber", "sharp saw"),
    ("tailor", "shop", "sews", "fine coats", "blue cloth", "silver needle"),
    ("farmer", "barn", "makes", "yellow cheese", "sweet milk", "copper pot"),
    ("printer", "cellar", "prints", "small books", "thin paper", "old press"),
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
NUMBERS = ["two", "three", "four", "five", "six", "ten", "twelve", "twenty"]
OPENING = "{name} is the {trade} of {village}, a village {site}."
SENTENCES = [
    "Every morning {they} walks to the {place} and {works} {goods}.",
    "The {trade} needs {material} and a {tool} to make {goods}.",
    "Last {season}, when {weather}, {name} stayed in the {place}.",
    "On {day} a cart brings {material} to {village}.",
    "The people of {village} buy {their} {goods} at the market.",
    "{name} has used the same {tool} for {number} years.",
    "In {season} {weather}, and few travellers came to the village {site}.",
    "A young helper carries the {material} and cleans the {tool}.",
    "Nobody in {village} {works} better {goods} than {name}.",
    "When the {tool} broke, the {trade} closed the {place} for {number} days.",
    "In the evening {they} counts {their} coins and locks the {place}.",
    "{name} likes to live {site}, even in {season}.",
]


def chronicle(random: Random) -> str:
    facts = dict(zip(("name", "they", "their"), random.choice(PEOPLE), strict=True))
    facts |= zip(("trade", "place", "works", "goods", "material", "tool"), random.choice(TRADES), strict=True)
    facts["village"], facts["site"] = random.choice(list(VILLAGES.items()))
    facts["season"], facts["weather"] = random.choice(list(SEASONS.items()))
    templates = [OPENING, *random.sample(SENTENCES, random.randint(6, 10))]
    return " ".join(
        it.format(**facts, day=random.choice(DAYS), number=random.choice(NUMBERS)) for it in templates
    )


if __name__ == "__main__":
    random = Random(0)
    text = "\n\n".join(chronicle(random) for _ in range(DOCUMENTS))
    (Path(__file__).parent / "corpus" / "villages.txt").write_text(f"{text}\n", encoding="utf-8")
