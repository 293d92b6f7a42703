"""The options of real training and serving programs stay readable."""

import dataclasses

import pytest

from asyncmon._events.secrets import REDACTED, mask, mask_command

OPTIONS = {
    "tokenizers": """
        bos_token eos_token pad_token unk_token sep_token cls_token mask_token image_token
        additional_special_tokens word_delimiter_token decoder_start_token_id forced_bos_token
        num_key_value_heads num_experts_per_token use_cls_token token_type_ids token_dropout
    """,
    "lm-eval": """
        tokenizer tokenizer_backend add_bos_token prefix_token_id max_gen_toks think_end_token
        tokenized_requests fewshot_as_multiturn gen_kwargs metric_key pass_at_k
    """,
    "vllm": """
        tokenizer-mode tokenizer-revision skip-tokenizer-init max-num-batched-tokens
        num-speculative-tokens long-prefill-token-threshold return-tokens-as-token-ids ssl-keyfile
        stop_token_ids spaces_between_special_tokens truncate_prompt_tokens compilation-pass-config
    """,
    "megatron": """
        tokenizer-type tokenizer-model json-keys calculate-per-token-loss moe-token-dispatcher-type
        moe-token-drop-policy max-tokens-to-oom apply-query-key-layer-scaling eod-mask-loss
        bert-no-binary-head class-token-length train-tokens kv-channels
    """,
    "torchrun": """
        nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf master-addr master-port
        node-rank max-restarts role log-dir local-ranks-filter start-method signals-to-handle
    """,
    "lightning": """
        trainer.accelerator trainer.strategy trainer.precision trainer.accumulate_grad_batches
        trainer.callbacks.monitor trainer.logger.init_args.project ckpt_path seed_everything
        model.init_args.pad_token data.text_key trainer.default_root_dir
    """,
    "diffusers": "placeholder_token initializer_token instance_prompt tokenizer_max_length",
    "nanogpt": "wandb_project wandb_run_name init_from tokens_per_iter always_save_checkpoint",
    "others": """
        input_key label_key prompt_key reward_key monitor_key sort_key key_dim keys sigma author
        bypass forward_pass num_passes session_id request_id rdzv-id auth_mode first_stage_key
    """,
}


@pytest.mark.parametrize("program", OPTIONS)
@pytest.mark.parametrize("value", ["eval/loss", "</s>", "4096", "Qwen/Qwen2.5-7B-Instruct"])
def test_real_options_stay_readable(program, value):
    names = OPTIONS[program].split()
    config = dict.fromkeys(names, value)
    command = [word for name in names for word in (f"--{name}", value, f"{name}={value}")]
    assert mask(config) == config
    assert mask_command(command) == command
    assert mask(" ".join(command)) == " ".join(command)


def test_of_all_the_trainers_and_generations_settings_only_the_hubs_token_is_masked():
    transformers = pytest.importorskip("transformers")
    names = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    names |= set(vars(transformers.GenerationConfig()))
    masked = mask({name: f"value-{number}" for number, name in enumerate(sorted(names))})
    hidden = {name for name, value in masked.items() if value == REDACTED}
    assert hidden - {"push_to_hub_token"} == {"hub_token"}
