"""Makes up a lighthouse's logbook, the long prompt of the demo and the benchmarks."""

import random

OPENING = (
    "This is the logbook of the lighthouse on Gannet Rock. Its keeper, Marta Lind, writes down "
    "the weather, the ships that pass and the work of each day."
)
QUESTION = "In one sentence, what does this logbook record?"
SKIES = ("clear", "overcast", "thick with fog", "heavy with rain", "streaked with high cloud")
WINDS = ("north", "north-east", "east", "south", "south-west", "west")
SHIPS = ("A trawler", "The mail boat", "A timber barge", "The island ferry", "A survey ship")
CARGOES = ("salt", "herring", "coal", "wool", "lamp oil", "seed potatoes", "roof slates")
CHORES = (
    "polished the great lens and trimmed the wicks",
    "painted the gallery rail",
    "mended the rope of the landing crane",
    "counted the gannets nesting on the cliff",
    "greased the clockwork that turns the light",
    "carried fresh water up from the cistern",
)


def logbook(days: int, seed: int = 0) -> str:
    """The same text for the same seed, of about 45 tokens a day."""
    draw = random.Random(seed)
    entries = [
        f"Day {day}. The sky was {draw.choice(SKIES)}, with a {draw.choice(WINDS)} wind of "
        f"{draw.randint(3, 40)} knots. {draw.choice(SHIPS)} passed before dusk, carrying "
        f"{draw.choice(CARGOES)}. I {draw.choice(CHORES)}."
        for day in range(1, days + 1)
    ]
    return "\n\n".join([OPENING, *entries])
