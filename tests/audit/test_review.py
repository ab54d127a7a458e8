"""The review page, in a real browser."""

import csv
import html
import json
import re
import shutil
import subprocess

import pytest
from support import picture

from f2c.audit.repairs import HEADER, Repair
from f2c.audit.review import write_review
from f2c.data.store.views import Loose
from f2c.files import write_table

# What a user does: rejects one repair, and all of the second page but one, goes back, and saves.
VISIT = """<pre id="seen"></pre><script>
const boxes = () => [...document.querySelectorAll("#rows input")], seen = {};
window.Blob = class extends Blob { constructor(parts) { super(parts); seen.saved = parts.flatMap(part => [...part]) } };
HTMLAnchorElement.prototype.click = function () { seen.name = this.download };
boxes()[5].click(); $("next").click(); $("reject").click(); boxes()[1].click();
$("previous").click(); $("save").click();
seen.unticked = boxes().flatMap((box, place) => box.checked ? [] : [place]);
seen.text = $("rows").textContent;
onload = () => $("seen").textContent = JSON.stringify(
  {...seen, width: document.images[0].naturalWidth, title: document.title});
</script>"""
NAMES = ["</script><img src=x onerror=document.title=1>", "=1+1", 'Zoë "Z", Jr', "caf\udce9"]


def rows_of(path):
    with open(path, newline="", encoding="latin-1") as file:
        return list(csv.reader(file))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_saves_the_accepted_rows_and_names_stay_text(tmp_path):
    pictures = [(Loose([picture()]), 0)] * 3
    repairs = [Repair(("move", f"{i}.jpg", NAMES[i % 4], "Ann", "why", "0.5"), pictures) for i in range(130)]
    write_table(tmp_path / "repairs.csv", HEADER, (repair.cells for repair in repairs))
    write_review(tmp_path / "repairs.csv", repairs, {"Faults": 130}, 32)
    with open(tmp_path / "audit.html", "a") as page:
        page.write(VISIT)
    offline = ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *offline, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", tmp_path / "audit.html"]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', shown, re.DOTALL)[1]))

    assert (seen["name"], seen["title"], seen["width"], seen["unticked"]) == ("repairs.csv", "Dataset audit", 96, [5])
    assert all(f"from {name} to Ann" in seen["text"] for name in NAMES[:3])
    (tmp_path / "saved.csv").write_bytes(bytes(seen["saved"]))
    header, *rows = rows_of(tmp_path / "repairs.csv")
    assert rows_of(tmp_path / "saved.csv") == [header, *rows[:5], *rows[6:100], rows[101]]
    assert rows[1][2] == "'=1+1"
