"""httpx's own `iter_lines` also breaks at U+0085, U+2028 and U+2029, which a token may hold."""


def lines_of(response):
    unfinished = ""
    for text in response.iter_text():
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines
    if unfinished:
        yield unfinished
