model: owner/name
