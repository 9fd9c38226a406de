"""What every part uses: failures, reports, rules, sets of indices, text and files."""
