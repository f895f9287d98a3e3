"""What every other part needs: errors, files, stored formats, logs, processes and retries."""
