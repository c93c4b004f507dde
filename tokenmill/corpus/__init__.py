"""Turn a user's data into batches of documents.

`plan_corpus` cuts each `Source` into chunks, by the kind of its input:

    train_file     file_inputs: find files (discovery, archives), tell their kinds (detection) and uses (roles)
    dataset_name   hub_plan, from what `datasets` lists (hub_listing)
    dataset=       python_data

`Chunk.read` gives each `InputFile` to its reader (readers/), which takes the text out of each record (extraction,
fields, conversations) and puts it in a `BatchBuilder`.
"""
