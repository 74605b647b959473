"""The comparison engine: walk the containers, judge the leaves, word the mismatches."""
