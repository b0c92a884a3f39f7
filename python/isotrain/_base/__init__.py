"""What every other part uses: errors, checks of arguments, nested values, and the current step."""
