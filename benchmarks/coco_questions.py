"""Derive the question files of docs/evaluation.md from COCO's instance annotations.

    python benchmarks/coco_questions.py OUT_DIR instances_train2017.json instances_val2017.json

It uses the photos in PHOTO_IDS, or, with --all, every photo of the annotation files.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

PHOTO_IDS = """
5802 6818 12448 17627 25560 37777 41888 51191 58636 60623 60760 79841 85329 86408 87038 111076 113588 118113 122745
143931 144941 153299 166532 173350 174482 181666 184321 184613 184791 191381 193271 204805 219578 222564 223648 224736
226111 233771 239274 242611 252219 262284 269105 286994 289393 293802 294832 296649 297343 303818 308394 309022 314294
318219 322864 324266 328757 329323 331352 336587 337264 348881 360772 368402 372938 374628 384213 384553 386164 386912
391895 397133 403013 403385 403817 412151 418281 443303 456496 458054 460347 462565 463730 480985 483108 491497 500663
502136 511321 515289 522418 522713 540186 542145 554625 555705 562150 565778 574769 579003
"""

Counts = dict[str, Counter[str]]  # For each photo's file name, how many of each object it shows.


def read_annotations(paths: list[Path], every_photo: bool) -> tuple[Counts, set[tuple[str, str]]]:
    """The counts, and the (photo, object) pairs marked as crowds, whose counts are not exact."""
    wanted = set(map(int, PHOTO_IDS.split()))
    counts: Counts = {}
    crowds = set()
    for path in paths:
        coco = json.loads(path.read_bytes())
        names = {category["id"]: category["name"] for category in coco["categories"]}
        files = {image["id"]: image["file_name"] for image in coco["images"] if every_photo or image["id"] in wanted}
        counts |= {file: Counter() for file in files.values()}
        for annotation in coco["annotations"]:
            if file := files.get(annotation["image_id"]):
                counts[file][names[annotation["category_id"]]] += 1
                if annotation["iscrowd"]:
                    crowds.add((file, names[annotation["category_id"]]))
    return dict(sorted(counts.items())), crowds


def is_there(name: str, where: str) -> str:
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in {where}?"


def likeliest_absent(counts: Counts, present: set[str]) -> list[str]:
    """POPE's adversarial rule: absent objects, by how often they appear beside the present ones in other photos."""
    together: Counter[str] = Counter()
    for objects in counts.values():
        together.update(dict.fromkeys(objects.keys() - present, len(objects.keys() & present)))
    return sorted(together, key=lambda name: (-together[name], name))


def any_of_three(counts: Counts, photos: list[str], total: int, rng: random.Random) -> list[dict]:
    """Alternately yes (the object is in exactly one of the three photos) and no."""
    rows: list[dict] = []
    while len(rows) < total:
        images = rng.sample(photos, 3)
        seen = Counter(name for image in images for name in counts[image])
        if once := sorted(name for name in seen if seen[name] == 1):
            yes = len(rows) % 2 == 0
            name = rng.choice(once if yes else likeliest_absent(counts, set(seen))[:5])
            answer = "yes" if yes else "no"
            rows.append({"images": images, "question": is_there(name, "any of these images"), "answer": answer})
    return rows


def question_files(counts: Counts, crowds: set[tuple[str, str]]) -> dict[str, list[dict]]:
    rng = random.Random(0)
    photos = rng.sample(list(counts), len(counts))
    split = len(photos) * 2 // 5
    files = {
        "validation": any_of_three(counts, photos[:split], 32, rng),
        "test": any_of_three(counts, photos[split:], 40, rng),
        "person": [
            {"image": photo, "question": is_there("person", "the image"), "answer": "yes" if "person" in seen else "no"}
            for photo, seen in counts.items()
        ],
        "pope": [],
        "count": [],
    }
    for photo in [photo for photo in photos if len(counts[photo]) >= 2][: len(photos) * 2 // 5]:
        present, absent = rng.sample(sorted(counts[photo]), 2), likeliest_absent(counts, set(counts[photo]))[:2]
        files["pope"] += [
            {"image": photo, "text": is_there(name, "the image"), "label": "yes" if name in present else "no"}
            for name in present + absent
        ]
    for photo, seen in counts.items():
        if countable := sorted(name for name in seen if seen[name] <= 5 and (photo, name) not in crowds):
            name = rng.choice(countable)
            question = f'How many objects of the kind "{name}" are in the image?'
            files["count"].append({"image": photo, "question": question, "answer": seen[name]})
    return files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in question_files(*read_annotations(arguments.annotations, arguments.all)).items():
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        (arguments.folder / f"{name}.jsonl").write_text(lines, encoding="utf-8")
