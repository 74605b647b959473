"""Finding the files that run in a process where a helper has patched torch's framework.

devtest would not see such a patch. So a file that imports the helper, directly or not, stays on
torch's framework, and so does everything else that this file imports, such as a test template.
"""

from collections import defaultdict
from pathlib import Path

from devtest._base.fileio import display_path
from devtest.migrate.imports import closure
from devtest.migrate.project import Project
from devtest.migrate.source import Patch


def find_patched_files(project: Project) -> dict[Path, str]:
    """Return each file that shares a process with a patch, with the reason."""
    graph = project.graph
    users = [usage.module.path for usage in project.usages if usage.used_names]
    loaded = graph.loaded_by(graph.importers_of(users))
    importers: dict[Path, list[Path]] = defaultdict(list)
    for path in loaded:
        for imported in graph.imports_of(path):
            importers[imported].append(path)
    usages = {path: usage for path in sorted(loaded) if (usage := project.usage_at(path))}
    # A file that patches only a class, and that nothing imports, may patch devtest's instead.
    patches = {
        path: min(usage.patches, key=lambda patch: (not patch.is_certain, patch.line))
        for path, usage in usages.items()
        if usage.patches and (importers[path] or usage.blockers)
    }
    helpers = closure(patches, importers.__getitem__)
    reasons = {}
    for path, importer in graph.loaded_by(helpers).items():
        helper, patch = helpers[importer], patches[helpers[importer]]
        if path != helper:
            reasons[path] = _reason(path, importer, helper, patch)
        elif importers[path]:
            action = f"line {patch.line} {patch.action}"
            reasons[path] = f"it patches torch's framework for the files that import it: {action}"
    return reasons


def _reason(path: Path, importer: Path, helper: Path, patch: Patch) -> str:
    place = f"{display_path(str(helper))}:{patch.line}"
    if importer == path:
        return f"it runs with a helper that patches torch's framework: {place} {patch.action}"
    name = display_path(str(importer))
    return f"{name} imports it while torch's framework is patched: {place} {patch.action}"
