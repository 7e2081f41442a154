import lorakit as lk


def test_accent_stored_apart_from_its_letter_reads_as_the_same_text():
    rows = [{"text": "caf\u00e9", "label": "th\u00e9"}, {"text": "cafe\u0301", "label": "the\u0301"}]
    read = lk.Data(rows, text="text", label="label").rows()
    assert read.values.tolist() == [["caf\u00e9", "th\u00e9"]] * 2
