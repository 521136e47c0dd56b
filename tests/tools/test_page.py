from html.parser import HTMLParser

import torch
from torch import nn

from support import compiled

NAME = "<script>alert(1)<&script>"


class Contents(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text, self.attributes = [], "", set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@torch.no_grad()
def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    layers = nn.ModuleDict({NAME: nn.Linear(6, 6)})

    def model(x):
        return layers[NAME](layers[NAME](x).softmax(0)).tanh()

    compiled(model, dump_dir=tmp_path, cpu_ops=["aten.tanh"])(torch.randn(4, 6))
    (page,) = tmp_path.rglob("*page.html")
    contents = Contents(page.read_text())
    assert "script" not in contents.tags and not contents.attributes & {"src", "href"}
    assert all(text in contents.text for text in (NAME, "listed in cpu_ops", "matmul_", "3 aicore"))
    assert contents.tags.count("rect") == 2  # the two temporaries
