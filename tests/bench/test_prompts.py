"""Files of prompts."""

import csv
import json

import pytest

from asyncmon.bench import read_prompts


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return read_prompts(tmp_path / name)

    return save_and_read


TWO = [{"prompt": "Café?"}, {"prompt": "b\u2028c"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Café?\nb\u2028c"),
        ("p.txt", "\ufeffCafé? \r\n\r\n\r\nb\u2028c\r\n"),
        ("p.JSONL", '"Café?"\n"b\u2028c"\n'),
        ("p.txt", '\ufeff\n{"id": 1, "prompt": "Café?"}\r\n{"text": "b\u2028c", "answer": 2}'),
        ("p.json", json.dumps(TWO, indent=2)),
        ("p.json", json.dumps(["Café?", "b\u2028c"])),
        ("p", '{"body": {"prompt": "Café?", "model": "x"}}\n{"question": "b\\u2028c"}'),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == TWO


def test_a_prompt_may_be_messages_with_fields_of_its_own(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    for entry, more in (
        (messages, {}),
        ({"messages": messages, "max_tokens": "5.0"}, {"max_tokens": 5}),
    ):
        (tmp_path / "p.jsonl").write_text(json.dumps(entry))
        assert read_prompts(tmp_path / "p.jsonl") == [{"messages": messages, **more}]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: it is not JSON"),
        (b'{"prompt": "a"}\n{"promt": "b"}', "line 2: it has no prompt.*promt"),
        (b'{"prompt": ""}', 'line 1: its prompt is ""'),
        (b'{"prompt": "a", "max_tokens": NaN}', "line 1: its max_tokens is NaN"),
        (b'{"messages": "a"}', "line 1: its messages"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: it is not JSON"),
        (b'[{"prompt": "a"}, 7]', "entry 2: 7 is no prompt"),
        (b"a\ncaf\xe9", "line 2: it is not UTF-8"),
        ("a".encode("utf-16-le"), "not UTF-8"),
        (b"\n \n", "no prompts"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_line_of_prompts_is_named(tmp_path, content, words):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"p.txt.*{words}"):
        read_prompts(tmp_path / "p.txt")


ROWS = [
    {"prompt": 'A "long" river, please', "max_tokens": 2048, "temperature": 0.7},
    {"prompt": "Three birds.\nBe brief."},
]
TABLE = """id|prompt|max_tokens|temperature
1|"A ""long"" river, please"|2048|0.7
2|"Three birds.
Be brief."||
"""
CSV = TABLE.replace("|", ",")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", CSV),
        ("p.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        (
            "p.csv",
            "sep=;\n" + TABLE.replace("|", ";").replace("0.7", "0,7").replace("2048", "2.048"),
        ),
        ("p.tsv", TABLE.replace("|", "\t").replace("2048", "2,048")),
        ("p.txt", TABLE.replace("|", "\t")),
        ("p.csv", f"Our prompts,,,\n\n{CSV},,,\n"),
        ("p.csv", TABLE.replace("|", ", ").replace("max_tokens", "Max Tokens")),
        ("p.csv", CSV.replace("2048", "2.048E+03").replace("prompt", "Question")),
        ("p.csv", CSV.replace("\n2,", "\nid,prompt,max_tokens,temperature\n2,")),
        ("p.csv", f"```csv\n{CSV}```\n"),
    ],
)
def test_a_table_is_read_by_its_columns(read, name, text):
    assert read(name, text) == ROWS


def test_in_a_table_of_one_column_a_comma_needs_no_quotes(read):
    assert read("p.csv", 'prompt\na, b\n"c, d"\n') == [{"prompt": "a, b"}, {"prompt": "c, d"}]


def test_total_is_a_prompt_where_it_can_be_no_row_of_totals(read):
    assert read("p.csv", "prompt\na\nTotal")[1] == {"prompt": "Total"}
    assert read("p.csv", "id,prompt\n1,Total\n2,a")[0] == {"prompt": "Total"}


def test_a_line_of_text_with_a_comma_is_no_header(read):
    assert read("p.txt", "Question, why?") == [{"prompt": "Question, why?"}]


def test_a_cell_may_be_long_or_hold_json(read):
    limit = csv.field_size_limit()
    assert read("p.csv", "prompt\n" + "a" * 200_000) == [{"prompt": "a" * 200_000}]
    assert csv.field_size_limit() == limit
    table = 'messages,stop\n"[{""role"": ""user"", ""content"": ""Hi""}]","[""a""]"'
    assert read("p.csv", table) == [
        {"messages": [{"role": "user", "content": "Hi"}], "stop": ["a"]}
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("topic,ask\nrivers,Name one", "no column is named.*'topic,ask'"),
        ("query,kind\nWhat is x,text\nWhat is y,math", "no column is named.*'query,kind'"),
        ("id,prompt\n1,a\n2,b, c", "line 3: it has more cells than the header"),
        ('id,prompt\n1,"a\nb"\n2,"c\n3,d', "line 4: its quotes"),
        ('prompt,tools\nHi,"[{""type"": 1]"', "line 2: .*tools"),
        ("user query,kind\nhello,text\nWhat is y,math", "no column is named"),
        ("query,kind,note\nhello,text\nWhat is y,math", "no column is named"),
        ("query, kind\nhello, text\nWhat is y, math", "no column is named"),
        ("query, kind\nhello,text\nWhat is y,math", "no column is named"),
        ("query,kind\nhello,text,\nWhat is y,math,", "no column is named"),
        ("query,kind\nhello, world,text\nWhat is y,math", "no column is named"),
        ("Support prompts, March\nid,text\n1,Hello", "a title with a separator"),
        ("Prompts, March\nid,text,Cost ($)\n1,Hello,text\n2,Bye,image", "a title with"),
        ("prompt,max_tokens\na,16\nb,16\nTotal,32\n", "line 4: it looks like a row of totals"),
        ("id,prompt\n1,", "line 2: it has no prompt"),
        ("prompt,max_tokens\na,1.000", 'line 2: its max_tokens is "1.000"'),
        ("prompt,max_tokens\na,1.5", 'line 2: its max_tokens is "1.5"'),
        ("prompt,temperature\na,hot", 'line 2: its temperature is "hot"'),
        ("prompt,ignore_eos\na,maybe", 'line 2: its ignore_eos is "maybe"'),
        ("prompt\n", "no prompts"),
    ],
)
def test_a_bad_row_is_named(read, text, words):
    with pytest.raises(ValueError, match=f"p.csv.*{words}"):
        read("p.csv", text)


def test_a_field_in_quotes_is_sent_as_what_it_stands_for(read):
    fields = {"temperature": "0.7", "top_p": "1", "seed": str(2**63 - 1), "ignore_eos": "False"}
    [prompt] = read("p.jsonl", json.dumps({"prompt": "a", "stop": "[END]", **fields}))
    assert prompt == {
        "prompt": "a",
        "stop": "[END]",
        "temperature": 0.7,
        "top_p": 1,
        "seed": 2**63 - 1,
        "ignore_eos": False,
    }


def sharegpt(*conversations):
    entries = [[{"from": who, "value": text} for who, text in turns] for turns in conversations]
    return json.dumps([{"id": "x", "conversations": turns} for turns in entries])


def test_a_conversation_gives_the_users_first_turn(read):
    text = sharegpt(
        [("human", "a"), ("gpt", "b"), ("human", "c")],
        [],
        [("gpt", "the rest of a long answer")],
        [("gpt", "d"), ("Human ", "e")],
        [("system", "f"), ("user", "g")],
    )
    messages = [{"role": "system", "content": "f"}, {"role": "user", "content": "g"}]
    assert read("p.json", text) == [{"prompt": "a"}, {"prompt": "e"}, {"messages": messages}]


def test_a_prompt_wins_over_a_conversation_and_text_stays_text(read):
    entry = {"prompt": "a", "conversation": [], "stop": '["'}
    assert read("p.jsonl", json.dumps(entry)) == [{"prompt": "a", "stop": '["'}]
    assert len(read("p.txt", "```a\nb\n```\n```c\nd\n```")) == 6


def test_a_title_may_have_a_comma(read):
    assert read("p.csv", "Support prompts, March\nid,prompt\n1,Hello") == [{"prompt": "Hello"}]
    assert read("p.csv", "Top 1,000 prompts\nid,text,note\n1,Hello,x") == [{"prompt": "Hello"}]


def test_an_unknown_speaker_is_named(read):
    with pytest.raises(ValueError, match=r"entry 2: .*humna"):
        read("p.json", sharegpt([("human", "a")], [("humna", "b")]))
