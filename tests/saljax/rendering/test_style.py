import pytest

from saljax.rendering.style import Canvas, make_style


@pytest.mark.parametrize(
    ("name", "texts", "expected"),
    [
        ("background", ["10 20 30", "(10, 20, 30)", "RGB(10, 20, 30)", "#0A141E "], (10, 20, 30)),
        ("canvas", ["80 X 60", "80*60", "80,60", "80 60", "80x60px"], Canvas(80, 60, True)),
        ("canvas", ["16 : 9", "16/9"], Canvas(16, 9, False)),
        ("keep", ["12 8", "(12, 8)", "[12,8]"], (12, 8)),
        ("margin", ["10 px", "10PX", "10\N{NO-BREAK SPACE}"], 10),
        ("margin", ["2.5 %"], "2.5%"),
    ],
)
def test_option_accepts_common_spellings(name, texts, expected):
    for text in texts:
        assert getattr(make_style(crop=True, **{name: text}), name) == expected
