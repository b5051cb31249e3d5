"""Generates text about a scene: prompts in the many ways that people type them, and questions with their replies."""

from string import ascii_lowercase

from numpy.random import RandomState

from .world import COLOURS, DIRECTIONS, SHAPES, Scene, choose

_OPENINGS = ("draw", "draw me", "please draw", "generate", "make", "show", "show me", "create", "paint", "there is")
_FRAMINGS = ("a picture of", "an image of", "a photo of", "a video of", "a clip of", "a drawing of")
_ARTICLES = ("a", "a", "a", "", "the", "one")
_ENDINGS = ("on grey", "on gray", "on a grey background", "on a plain gray background", "please", "!", ".")
_VERBS = ("moving", "moving", "moving", "moves", "move", "going", "goes", "that moves", "is moving", "sliding", "")
_NAMES = {"circle": ("ball", "disc", "dot"), "square": ("box", "block", "cube"), "triangle": ("triangle",)}
_WAYS = {
    "left": ("to the left", "leftwards"),
    "right": ("to the right", "rightwards"),
    "up": ("upwards", "upward", "to the top"),
    "down": ("downwards", "downward", "to the bottom"),
}
_QUESTIONS = {
    "all": (
        "what is this?",
        "what is it?",
        "what is in the picture?",
        "what is in this image?",
        "what does the picture show?",
        "what does this video show?",
        "what do you see?",
        "what happens in the clip?",
        "describe the image.",
        "describe this picture.",
        "describe the video.",
        "caption this.",
        "what colour and shape is it?",
        "name the shape and its color.",
    ),
    "colour": ("what colour is it?", "what color is it?", "what colour is the shape?", "which color is this?"),
    "shape": ("what shape is it?", "which shape is this?", "what shape is in the picture?"),
    "direction": ("which way does it move?", "where is it moving?", "in which direction does the shape move?"),
}
_NO_MEDIA = "show me a picture of a shape"


def phrases() -> list[str]:
    """Return texts that together contain every known word, for building the tokenizer's vocabulary."""
    groups = (
        *_NAMES.values(),
        *_WAYS.values(),
        *_QUESTIONS.values(),
        _OPENINGS,
        _FRAMINGS,
        _ARTICLES,
        _ENDINGS,
        _VERBS,
    )
    return [*COLOURS, *SHAPES, *DIRECTIONS, _NO_MEDIA, *(text for group in groups for text in group)]


def _joined(random: RandomState, words: list[str]) -> str:
    """Join the words, and sometimes insert a made-up one, so that the model learns to ignore unknown words."""
    if random.rand() < 0.15:
        unknown = "".join(choose(random, [*ascii_lowercase]) for _ in range(random.randint(2, 9)))
        words.insert(random.randint(len(words) + 1), unknown)
    return " ".join(filter(None, words))


def prompt(random: RandomState, scene: Scene, moving: bool, vague: float) -> str:
    """Return a random prompt for `scene`. `vague` is the chance of leaving out the colour, and likewise the shape."""

    def sometimes(chance: float, options: tuple[str, ...], otherwise: str = "") -> str:
        return choose(random, options) if random.rand() < chance else otherwise

    colour = sometimes(vague, ("",), scene.colour)
    shape = sometimes(vague, ("shape", ""), sometimes(0.15, _NAMES[scene.shape], scene.shape))
    words = [sometimes(0.2, _OPENINGS), sometimes(0.1, _FRAMINGS), choose(random, _ARTICLES), colour, shape]
    if moving and scene.direction and random.rand() < 0.95:
        words += [choose(random, _VERBS), sometimes(0.3, _WAYS[scene.direction], scene.direction)]
    return _joined(random, [*words, sometimes(0.15, _ENDINGS)])


def exchange(random: RandomState, scene: Scene | None, moving: bool) -> tuple[str, str]:
    """Return a random question about `scene` and its reply. `scene` is None when no image or video is shown."""
    topics = ["all", "all", "all", "colour", "shape"]  # Repeats make a topic likelier.
    if moving:
        topics += ["direction"] * 3
    topic = choose(random, topics)
    question = choose(random, _QUESTIONS[topic])
    if random.rand() < 0.3:
        question = question[:-1]  # Drop the closing punctuation.
    question = _joined(random, question.split())
    if scene is None:
        return question, _NO_MEDIA
    whole = f"a {scene.colour} {scene.shape}" + (f" moving {scene.direction}" if moving else "")
    return question, whole if topic == "all" else getattr(scene, topic)
