"""Score `complete` on simulated scans: python -m benchmarks.completer.score MESHES"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from benchmarks.completer.cases import KINDS, Case, cases, chamfer, score_added
from sumi_refiner import SUMICompletion, complete, complete_scans, view
from sumi_refiner.data import open_data
from sumi_refiner.pipeline import load_model

PERCENTILES = (90, 50, 10, 0)


def judged(confidence: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The AUROC, and the mean gap between confidence and the share that is right, over ten equal bins."""
    auroc = mannwhitneyu(confidence[right], confidence[~right])[0] / right.sum() / (~right).sum()
    bins = np.array_split(confidence.argsort(), 10)
    return auroc, float(np.mean([abs(confidence[rows].mean() - right[rows].mean()) for rows in bins]))


def best_of(samples: int, case: Case, model: SUMICompletion) -> float:
    return min(
        chamfer(complete(case.scan, model=model, sample=True, seed=n), case.truth) for n in range(samples)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--model", type=Path, help="the bundled one by default")
    parser.add_argument("--samples", type=int, default=8, help="of each upright scan")
    parser.add_argument("--picture", type=Path, help="a PNG of upright cases, from good to the worst")
    arguments = parser.parse_args()
    shapes, model = (
        open_data(arguments.meshes, views=1).split(arguments.split).shapes,
        load_model(arguments.model),
    )

    print(
        "| scans | hidden F | wrong | repeats | points | CD-L1 | of the scan | AUROC | calibration | notes |"
    )
    print("|---" * 10 + "|")
    afterwards = []
    for kind in arguments.kinds:
        scans = list(cases(shapes, kind))
        results = complete_scans([case.scan for case in scans], model=model)
        scores, is_new, right = zip(
            *(
                score_added(case, result.points[result.generated])
                for case, result in zip(scans, results, strict=True)
            ),
            strict=True,
        )
        auroc = calibration = np.nan
        if model.surface:
            confidence = np.concatenate([result.confidence[result.generated] for result in results])
            auroc, calibration = judged(confidence[np.concatenate(is_new)], np.concatenate(right))
        hidden_f, wrong, repeats, count, cd_l1 = np.nanmean(scores, axis=0)
        alone = np.mean([chamfer(*case) for case in scans])
        noted = np.array([bool(result.notes) for result in results])
        print(
            f"| {kind} | {hidden_f:.3f} | {wrong:.1%} | {repeats:.1%} | {count:,.0f} | {cd_l1:.2f} "
            f"| {alone:.2f} | {auroc:.2f} | {calibration:.3f} | {noted.mean():.0%} |",
            flush=True,
        )
        if kind != "upright":
            continue
        f_scores = np.array(scores)[:, 0]
        if noted.any():
            afterwards.append(f"Hidden F of the upright scans that got a note: {f_scores[noted].mean():.2f}")
        if arguments.samples and model.surface:
            best = np.mean([best_of(arguments.samples, case, model) for case in scans])
            afterwards.append(
                f"The best of {arguments.samples} samples: CD-L1 {best:.2f} ({best / cd_l1 - 1:+.1%})"
            )
        if arguments.picture:
            rows = [f_scores.argsort()[(len(scans) - 1) * share // 100] for share in PERCENTILES]
            view.grid(
                {"Completed": [results[row].points for row in rows]},
                scans=[scans[row].scan for row in rows],
                truths=[scans[row].truth for row in rows],
                names=[f"hidden F {f_scores[row]:.2f}" for row in rows],
            ).savefig(arguments.picture, dpi=110)
    print("", *afterwards, sep="\n")


if __name__ == "__main__":
    main()
