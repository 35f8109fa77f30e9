"""`samebit serve --record`: keeps every answer in files that are chained by hash."""
