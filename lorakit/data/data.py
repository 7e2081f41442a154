"""`lk.Data`: what to train on, and a look at it before any rank starts."""

import os
from typing import TYPE_CHECKING

from lorakit.data.settings import DataSettings
from lorakit.data.sources import lists_files
from lorakit.errors import DataError
from lorakit.files import FileList, StrPath
from lorakit.models.pretrained import Pretrained

if TYPE_CHECKING:
    import pandas as pd

    from lorakit.data.preview import Preview


class Data(DataSettings):
    """Training rows, held-out rows, and the columns that pick the task.

    `train` is a file (CSV, TSV, JSON, JSONL or text, gzipped or not; Parquet; Excel), a folder, a glob or a
    list of files; or a list of dicts, a DataFrame or a `datasets.Dataset`. `eval` is another, or the fraction
    of `train` to hold out, chosen by `split_seed`.

    - `text=`: language modelling.
    - `prompt=, response=`: instruction tuning, with loss on the response. Each is text or messages.
    - `messages=`: chat, with loss on the assistant's turns.
    - `prompt=, chosen=, rejected=`: preference tuning by DPO.
    - `text=, label=`: classification, or with lists of labels multi-label classification.
    - `text=, score=`: regression.
    - none: any map-style dataset for your own `loss=`, batched by `collate`.

    `tools=` and `system=` name columns of a chat's tools and system prompt. Beside `messages=`, columns of
    those names are used unless you pass `""`. `template_options` go to the chat template.

    `text`, `prompt`, `response` and `system` may be templates over several columns: `"{title}: {body}"`.
    Examples are cut at `max_length` tokens, or at the model's limit. `eval_limit` evaluates on a sample of
    that many rows. `encoding`, `delimiter` and `quoted` are needed only where a file is ambiguous.
    """

    def rows(self) -> "pd.DataFrame":
        """The training rows as read, with the columns as you named them, less any that `eval=` holds out."""
        import pandas as pd

        source = self.source(FileList(map(os.fspath, self.train)) if lists_files(self.train) else self.train)
        rows = [row.cells for row in source if row.cells]
        if not rows:
            raise DataError(f"{source.name} has no rows.")
        for note in source.notes(source.file_notes):
            print(note)
        return pd.DataFrame([rows[index] for index in self.split(len(rows))[0]])

    def preview(self, model: StrPath | Pretrained, *, rows: int = 3) -> "Preview":
        """The first examples as `model` sees them, with the tokens that carry loss marked."""
        from lorakit.data.preview import preview

        return preview(self, model, rows)
