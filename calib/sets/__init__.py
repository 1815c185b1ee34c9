"""Sets on disk: writing them safely, opening, checking, converting and merging them."""
