"""The representation of results in notebooks and at the Python prompt."""

from abc import ABC, abstractmethod
from functools import partial
from html import escape

import polars as pl

_make_table_config = partial(
    pl.Config, tbl_hide_column_data_types=True, tbl_rows=16, tbl_cols=12, float_precision=3
)


class TableReprMixin(ABC):
    """Implements `repr` and its HTML equivalent as a title followed by a table."""

    @abstractmethod
    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        """Return the title and the table."""

    def __repr__(self) -> str:
        with _make_table_config(fmt_str_lengths=100):
            title, table = self.build_repr_content()
            return f"{type(self).__name__}: {title}\n{table}"

    def _repr_html_(self) -> str:
        with _make_table_config(fmt_str_lengths=200):
            title, table = self.build_repr_content()
            return f"<p><b>{type(self).__name__}</b>: {escape(title)}</p>{table._repr_html_()}"
