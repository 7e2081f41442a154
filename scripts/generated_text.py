"""Seeded generators of all the text in data/: plans with dates, word problems, requests and chats."""

import calendar
import datetime
from random import Random

NAMES = ["Mia", "Tom", "Ana", "Raj", "Kim", "Leo", "Zoe", "Ben", "Eva", "Sam", "Ida", "Omar"]
CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Delhi", "Paris", "Tokyo", "Quito"]
THINGS = ["apples", "books", "coins", "pens", "shells", "stamps", "kites", "cups"]
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_FIRST_NINE = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"]
_TEENS = ["tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth", "seventeenth"]
ORDINALS = [*_FIRST_NINE, *_TEENS, "eighteenth", "nineteenth", "twentieth"]
ORDINALS += [*(f"twenty-{word}" for word in _FIRST_NINE), "thirtieth", "thirty-first"]


def some_date(random: Random) -> datetime.date:
    year, month = random.randint(1950, 2049), random.randint(1, 12)
    return datetime.date(year, month, random.randint(1, calendar.monthrange(year, month)[1]))


def plan(random: Random, date: datetime.date) -> str:
    """A sentence with the date written as people write dates."""
    month, day, year = MONTHS[date.month - 1], ORDINALS[date.day - 1], date.year
    when = random.choice(
        [
            f"the {day} of {month}, {year}",
            f"{month} the {day}, {year}",
            f"{month} {date.day}, {year}",
            f"{date.day} {month} {year}",
        ]
    )
    name, city = random.choice(NAMES), random.choice(CITIES)
    return random.choice(
        [
            f"{name} lands in {city} on {when}.",
            f"{name} was born on {when}.",
            f"On {when}, {name} moves to {city}.",
            f"The fair in {city} opens on {when}.",
            f"Meet {name} on {when}.",
            f"On {when}, it snows in {city}.",
        ]
    )


def diary_entry(random: Random) -> str:
    """A plan, and remarks on its date. No entry writes a date as YYYY-MM-DD."""
    date = some_date(random)
    parts = [("day", f"{date.day:02}"), ("month", f"{date.month:02}"), ("year", str(date.year))]
    random.shuffle(parts)
    if random.random() < 0.5:
        names, digits = zip(*parts, strict=True)
        remark = f"As {'/'.join(names)} that is {random.choice('/.').join(digits)}."
    else:
        wording = random.choice(["That is {}, {}, {}.", "It is {} and {} and {}.", "Note the {}, {} and {}."])
        remark = wording.format(*map(" ".join, parts))
    return plan(random, date) + random.choice(" \n") + remark


def word_problem(random: Random) -> dict[str, str]:
    """Sums of one to six steps, so that lengths are uneven."""
    name, things, count = random.choice(NAMES), random.choice(THINGS), random.randint(5, 30)
    question, answer = [f"{name} has {count} {things}."], []
    for _ in range(random.randint(1, 6)):
        friend = random.choice([other for other in NAMES if other != name])
        if count > 2 and random.random() < 0.5:
            change, sign = random.randint(2, min(count - 1, 12)), "-"
            question.append(random.choice([f"{name} loses {change}.", f"{name} gives {change} to {friend}."]))
        else:
            change, sign = random.randint(2, 12), "+"
            question.append(
                random.choice([f"{name} buys {change} more.", f"{friend} gives {name} {change}."])
            )
        before, count = count, count + change if sign == "+" else count - change
        answer.append(f"{before} {sign} {change} = {count}.")
    question.append(f"How many {things} does {name} have now?")
    return {"question": " ".join(question), "answer": " ".join([*answer, f"The answer is {count}."])}


_REQUESTS = {
    "alarm": [
        "wake me up {time}",
        "set an alarm for {time}",
        "I must be awake {time}",
        "cancel my alarm {time}",
    ],
    "food": [
        "order a pizza for {name}",
        "book a table {time}",
        "find sushi in {city}",
        "I want lunch {time}",
    ],
    "message": ["text {name} that I am late", "email {name} {time}", "tell {name} hello", "reply to {name}"],
    "music": [
        "play some jazz {time}",
        "skip this song",
        "play {name}'s playlist",
        "turn the radio on {time}",
    ],
    "travel": [
        "book a flight to {city}",
        "find a train to {city}",
        "get a taxi {time}",
        "find a hotel in {city}",
    ],
    "weather": [
        "will it rain {time}",
        "how cold is {city}",
        "is it sunny in {city}",
        "get the forecast {time}",
    ],
}
INTENTS = list(_REQUESTS)


def request(random: Random, intent: str) -> str:
    """Something said to a voice assistant."""
    time = random.choice(["tonight", "tomorrow", "this evening", "next Monday", "this weekend"])
    core = random.choice(_REQUESTS[intent]).format(
        time=time, name=random.choice(NAMES), city=random.choice(CITIES)
    )
    text = (
        random.choice(["", "hey, ", "OK, ", "quick one: "])
        + core
        + random.choice(["", ", please", ", thanks"])
    )
    return text[0].upper() + text[1:]


def chat(random: Random) -> list[dict[str, str]]:
    """One to three questions about dates, some under a system message."""
    turns = [("system", "Answer briefly.")] if random.random() < 0.3 else []
    date = some_date(random)
    facts = {"day": f"{date.day:02}", "month": f"{date.month:02}", "year": str(date.year)}
    opening = plan(random, date) + " "
    for part in random.sample(list(facts), random.randint(1, 3)):
        turns += [
            ("user", f"{opening}Which {part} is that?"),
            ("assistant", f"That is {part} {facts[part]}."),
        ]
        opening = ""
    return [{"role": role, "content": content} for role, content in turns]
