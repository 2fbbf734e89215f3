BEGIN TRANSACTION;
CREATE TABLE hpo_batch_answers (
	id VARCHAR(32) NOT NULL, 
	result_id VARCHAR(32) NOT NULL, 
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	name VARCHAR(255), 
	budget_bytes BIGINT NOT NULL, 
	max_batch BIGINT NOT NULL, 
	bound VARCHAR(16) NOT NULL, 
	eval_batch BIGINT, 
	peak_bytes BIGINT NOT NULL, 
	weights_bytes BIGINT NOT NULL, 
	gradients_bytes BIGINT NOT NULL, 
	optimizer_bytes BIGINT NOT NULL, 
	activations_bytes BIGINT NOT NULL, 
	other_bytes BIGINT NOT NULL, 
	message TEXT NOT NULL, 
	hit BOOLEAN NOT NULL, 
	attempts TEXT NOT NULL, 
	seconds DOUBLE NOT NULL, 
	study VARCHAR(255), 
	trial BIGINT, 
	params TEXT NOT NULL, 
	host VARCHAR(255) NOT NULL, 
	username VARCHAR(255) NOT NULL, 
	version VARCHAR(255) NOT NULL, 
	created_us BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_answers" VALUES('d994aab70fec40f094e503f71e8e57c6','58b2513f0d4a8d5f3c423055470030f3','0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-256',1992294,256,'ceiling',NULL,1105080,76840,76840,153696,797704,0,'',0,'[256]',9.23914344999957393156e-01,'sweep',0,'{"width": 256, "too_big": "prune"}','node-1','worker','0.2.0',1798879000744530);
INSERT INTO "hpo_batch_answers" VALUES('9c2dcf1d577841d59aa0379268594515','3bd94488c361b0c60af67c03c943f1e0','11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-768',1992294,130,'memory',NULL,1959704,230440,230440,460896,1037928,0,'',0,'[130]',1.97699922999845512094e-01,'sweep',1,'{"width": 768, "too_big": "shrink"}','node-1','worker','0.2.0',1798879001160864);
INSERT INTO "hpo_batch_answers" VALUES('8c3be76b431e467d9a464fa609fa4f46','3bd94488c361b0c60af67c03c943f1e0','11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-768',1992294,130,'memory',NULL,1959704,230440,230440,460896,1037928,0,'',0,'[105]',2.54751241999883859534e-01,'sweep',2,'{"width": 768, "too_big": "split"}','node-1','worker','0.2.0',1798879001503587);
INSERT INTO "hpo_batch_answers" VALUES('f4529fdca8924a41bc7f15c1c9e5158f','6cb42d09f1262fa888738c59e11be9dc','e34f4b6f53e891b4c8003b4444517e76565459efde30a0fc6927eefcbf2d0dbf','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-2048',1992294,0,'memory',NULL,3506660,614440,614440,1228896,1048884,0,'',1,'[]',0.0419160720000491,'sweep',3,'{"width": 2048, "too_big": "prune"}','node-1','worker','0.2.0',1798879001643226);
INSERT INTO "hpo_batch_answers" VALUES('1e444e6f361e406db54b34902f309ddc','73e2d90e69aedced0d78dd912abb7c7f','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512',3442684723,64,'ceiling',NULL,23068672,153640,153640,307296,17320948,5133148,'',0,'[64]',2.50362450000011449446e-01,'heavy',0,'{"width": 512}','node-1','worker','0.2.0',1798879002044765);
INSERT INTO "hpo_batch_answers" VALUES('e8100a501d3d431997b145a2a0d5cd60','caa330dd7debd7c0c51a4628e5c89da4','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512',2996410777,51,'memory',NULL,23068672,153640,153640,307296,17263748,5190348,'',1,'[]',4.15278529999341117218e-02,'heavy',1,'{"width": 512}','node-1','worker','0.2.0',1798879002244200);
INSERT INTO "hpo_batch_answers" VALUES('02b9cfd7a0514dc7926da1cc244f9281','caa330dd7debd7c0c51a4628e5c89da4','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512',2996410777,40,'memory',NULL,23068672,153640,153640,307296,17215348,5238748,'',1,'[]',4.11500479999631352256e-02,'heavy',2,'{"width": 512}','node-1','worker','0.2.0',1798879002440375);
CREATE TABLE hpo_batch_curves (
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	mode VARCHAR(16) NOT NULL, 
	variant VARCHAR(255) NOT NULL, 
	host VARCHAR(255) NOT NULL, 
	username VARCHAR(255) NOT NULL, 
	version VARCHAR(255) NOT NULL, 
	created_us BIGINT NOT NULL, 
	curve TEXT NOT NULL, 
	PRIMARY KEY (signature, environment, mode, variant)
);
INSERT INTO "hpo_batch_curves" VALUES('0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','train','','node-1','worker','0.2.0',1798879000744530,'{"format":1,"caching":false,"resident":{"weights":76840,"gradients":76840,"optimizer":153696,"activations":0,"other":0},"polynomials":[[65536.0,0.0,0.0],[1024.0,0.0,0.0],[10240.0,0.0,0.0],[40.0,0.0,0.0],[0.0,256.0,0.0],[0.0,8.0,0.0],[0.0,1024.0,0.0],[0.0,40.0,0.0],[4.0,0.0,0.0]],"events":[0,1,2,3,4,5,6,6,-7,7,7,8,8,8,7,-12,7,-14,-10,6,2,3,-15,6,-16,-8,0,1,-19,-13,8,0,0,8,1,1,8,2,2,8,3,3,0,0,-34,1,1,-36,-35,2,2,-38,-37,3,3,-41,-40,-39,4,5,-6,-5,6,6,-44,7,-9,7,8,8,-21,-20,-18,-17,-11,8,7,-49,7,-51,-47,6,2,3,-52,6,-53,-45,0,1,-56,-50,0,0,-59,1,1,-61,-60,2,2,-63,-62,3,3,-66,-65,-64,4,5,-43,-42,6,6,-69,7,-46,7,8,8,-58,-57,-55,-54,-48,8,7,-74,7,-76,-72,6,2,3,-77,6,-78,-70,0,1,-81,-75,0,0,-84,1,1,-86,-85,2,2,-88,-87,3,3,-91,-90,-89],"anchors":[]}');
INSERT INTO "hpo_batch_curves" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','train','','node-1','worker','0.2.0',1798879001160864,'{"format":1,"caching":false,"resident":{"weights":230440,"gradients":230440,"optimizer":460896,"activations":0,"other":0},"polynomials":[[196608.0,0.0,0.0],[3072.0,0.0,0.0],[30720.0,0.0,0.0],[40.0,0.0,0.0],[0.0,256.0,0.0],[0.0,8.0,0.0],[0.0,3072.0,0.0],[0.0,40.0,0.0],[4.0,0.0,0.0]],"events":[0,1,2,3,4,5,6,6,-7,7,7,8,8,8,7,-12,7,-14,-10,6,2,3,-15,6,-16,-8,0,1,-19,-13,8,0,0,8,1,1,8,2,2,8,3,3,0,0,-34,1,1,-36,-35,2,2,-38,-37,3,3,-41,-40,-39,4,5,-6,-5,6,6,-44,7,-9,7,8,8,-21,-20,-18,-17,-11,8,7,-49,7,-51,-47,6,2,3,-52,6,-53,-45,0,1,-56,-50,0,0,-59,1,1,-61,-60,2,2,-63,-62,3,3,-66,-65,-64,4,5,-43,-42,6,6,-69,7,-46,7,8,8,-58,-57,-55,-54,-48,8,7,-74,7,-76,-72,6,2,3,-77,6,-78,-70,0,1,-81,-75,0,0,-84,1,1,-86,-85,2,2,-88,-87,3,3,-91,-90,-89],"anchors":[]}');
INSERT INTO "hpo_batch_curves" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','split','09779de8a456851d91d2eb63c633ef2d','node-1','worker','0.2.0',1798879001503587,'{"format":1,"caching":false,"resident":{"weights":230440,"gradients":230440,"optimizer":460896,"activations":0,"other":0},"polynomials":[[196608.0,0.0,0.0],[3072.0,0.0,0.0],[30720.0,0.0,0.0],[40.0,0.0,0.0],[65536.0,0.0,0.0],[2048.0,0.0,0.0],[0.0,3072.0,0.0],[0.0,40.0,0.0],[4.0,0.0,0.0],[8.0,0.0,0.0]],"events":[0,1,2,3,4,5,6,6,-7,7,7,8,8,-9,8,-11,8,8,7,-15,-12,7,-16,-10,6,2,3,-17,6,-18,-8,0,1,-21,-14,8,-13,6,6,-25,7,7,8,8,-27,8,-29,8,8,7,-33,-30,7,-34,-28,6,2,3,-38,-37,-35,6,-36,-26,0,1,-41,-40,-39,-32,8,-31,9,8,-43,-42,-24,8,0,0,8,1,1,8,2,2,8,3,3,0,0,-57,1,1,-59,-58,2,2,-61,-60,3,3,-64,-63,-62,4,5,-23,-22,-20,-19,-6,-5,6,6,-67,7,7,8,8,-69,8,-71,8,8,7,-75,-72,7,-76,-70,6,2,3,-77,6,-78,-68,0,1,-81,-74,8,-73,6,6,-85,7,7,8,8,-87,8,-89,8,8,7,-93,-90,7,-94,-88,6,2,3,-98,-97,-95,6,-96,-86,0,1,-101,-100,-99,-92,8,-91,9,8,-103,-102,-84,-44,0,0,-105,1,1,-107,-106,2,2,-109,-108,3,3,-112,-111,-110,4,5,-83,-82,-80,-79,-66,-65,6,6,-115,7,7,8,8,-117,8,-119,8,8,7,-123,-120,7,-124,-118,6,2,3,-125,6,-126,-116,0,1,-129,-122,8,-121,6,6,-133,7,7,8,8,-135,8,-137,8,8,7,-141,-138,7,-142,-136,6,2,3,-146,-145,-143,6,-144,-134,0,1,-149,-148,-147,-140,8,-139,9,8,-151,-150,-132,-104,0,0,-153,1,1,-155,-154,2,2,-157,-156,3,3,-160,-159,-158],"anchors":[]}');
INSERT INTO "hpo_batch_curves" VALUES('e34f4b6f53e891b4c8003b4444517e76565459efde30a0fc6927eefcbf2d0dbf','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','train','','node-1','worker','0.2.0',1798879001643226,'{"format":1,"caching":false,"resident":{"weights":614440,"gradients":614440,"optimizer":1228896,"activations":0,"other":0},"polynomials":[[524288.0,0.0,0.0],[8192.0,0.0,0.0],[81920.0,0.0,0.0],[40.0,0.0,0.0],[0.0,256.0,0.0],[0.0,8.0,0.0],[0.0,8192.0,0.0],[0.0,40.0,0.0],[4.0,0.0,0.0]],"events":[0,1,2,3,4,5,6,6,-7,7,7,8,8,8,7,-12,7,-14,-10,6,2,3,-15,6,-16,-8,0,1,-19,-13,8,0,0,8,1,1,8,2,2,8,3,3,0,0,-34,1,1,-36,-35,2,2,-38,-37,3,3,-41,-40,-39,4,5,-6,-5,6,6,-44,7,-9,7,8,8,-21,-20,-18,-17,-11,8,7,-49,7,-51,-47,6,2,3,-52,6,-53,-45,0,1,-56,-50,0,0,-59,1,1,-61,-60,2,2,-63,-62,3,3,-66,-65,-64,4,5,-43,-42,6,6,-69,7,-46,7,8,8,-58,-57,-55,-54,-48,8,7,-74,7,-76,-72,6,2,3,-77,6,-78,-70,0,1,-81,-75,0,0,-84,1,1,-86,-85,2,2,-88,-87,3,3,-91,-90,-89],"anchors":[]}');
INSERT INTO "hpo_batch_curves" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','train','','node-1','worker','0.2.0',1798879002044765,'{"format":1,"caching":true,"resident":{"weights":153640,"gradients":153640,"optimizer":307296,"activations":0,"other":0},"polynomials":[[131072.0,0.0,0.0],[2048.0,0.0,0.0],[20480.0,0.0,0.0],[40.0,0.0,0.0],[0.0,256.0,0.0],[0.0,8.0,0.0],[0.0,2048.0,0.0],[8519680.0,0.0,0.0],[0.0,40.0,0.0],[4.0,0.0,0.0],[0.0,0.0,0.0]],"events":[0,1,2,3,4,5,6,7,6,-7,8,8,9,9,9,8,-13,8,-15,-11,6,7,2,3,10,-21,-16,6,-17,-9,0,1,10,-25,-22,-14,0,0,1,1,2,2,3,3,0,1,2,3,-37,-36,-35,-34,4,5,-6,-5,6,6,-40,8,-10,8,9,9,-24,-23,-20,-19,-12,9,8,-45,8,-47,-43,6,2,3,10,-52,-48,6,-49,-41,0,1,10,-56,-53,-46,0,1,2,3,-60,-59,-58,-57,4,5,-39,-38,6,6,-63,8,-42,8,9,9,-55,-54,-51,-50,-44,9,8,-68,8,-70,-66,6,2,3,10,-75,-71,6,-72,-64,0,1,10,-79,-76,-69,0,1,2,3,-83,-82,-81,-80],"anchors":[]}');
CREATE TABLE hpo_batch_environments (
	id VARCHAR(64) NOT NULL, 
	kind VARCHAR(16) NOT NULL, 
	device VARCHAR(255) NOT NULL, 
	capacity_bytes BIGINT NOT NULL, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_environments" VALUES('1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','cpu','cpu',0,'{"attention_fast_path": "True", "cublas_precision": "none", "cudnn": "True", "cudnn_attention": "True", "cudnn_benchmark": "False", "cudnn_deterministic": "False", "cudnn_precision": "none", "cudnn_tf32": "True", "default_device": "cpu", "default_dtype": "torch.float32", "deterministic": "(False, False)", "efficient_attention": "True", "flash_attention": "True", "kernels": "x86_64 AVX512", "math_attention": "True", "matmul_precision": "highest", "mkldnn": "True", "threads": "1", "torch": "2.14.1+cu130"}');
INSERT INTO "hpo_batch_environments" VALUES('92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','cuda','Null T4',4294967296,'{"allocator": "", "attention_fast_path": "True", "cublas_precision": "none", "cublas_workspace": "", "cuda": "13.0", "cudnn": "True", "cudnn_attention": "True", "cudnn_benchmark": "False", "cudnn_deterministic": "False", "cudnn_precision": "none", "cudnn_tf32": "True", "cudnn_version": "92400", "default_dtype": "torch.float32", "deterministic": "(False, False)", "efficient_attention": "True", "flash_attention": "True", "math_attention": "True", "matmul_precision": "highest", "mkldnn": "True", "torch": "2.14.1+cu130"}');
CREATE TABLE hpo_batch_leases (
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	token VARCHAR(32) NOT NULL, 
	expires_ms BIGINT NOT NULL, 
	PRIMARY KEY (signature, environment)
);
INSERT INTO "hpo_batch_leases" VALUES('0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','',0);
INSERT INTO "hpo_batch_leases" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','',0);
INSERT INTO "hpo_batch_leases" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','e36276c7ef7fc613da71494fcfbba36a6b761aacf9c3ff067682388848748582','',0);
CREATE TABLE hpo_batch_models (
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	name VARCHAR(255), 
	model_class VARCHAR(255) NOT NULL, 
	parameter_count BIGINT NOT NULL, 
	optimizer VARCHAR(255) NOT NULL, 
	autocast VARCHAR(255), 
	sample_shapes TEXT NOT NULL, 
	created_us BIGINT NOT NULL, 
	PRIMARY KEY (signature, environment)
);
INSERT INTO "hpo_batch_models" VALUES('0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-256','Sequential',19210,'Adam',NULL,'float32[64], int64[]',1798879000744530);
INSERT INTO "hpo_batch_models" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-768','Sequential',57610,'Adam',NULL,'float32[64], int64[]',1798879001160864);
INSERT INTO "hpo_batch_models" VALUES('e34f4b6f53e891b4c8003b4444517e76565459efde30a0fc6927eefcbf2d0dbf','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-2048','Sequential',153610,'Adam',NULL,'float32[64], int64[]',1798879001643226);
INSERT INTO "hpo_batch_models" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512','Sequential',38410,'Adam',NULL,'float32[64], int64[]',1798879002044765);
CREATE TABLE hpo_batch_observations (
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	id VARCHAR(32) NOT NULL, 
	mode VARCHAR(16) NOT NULL, 
	variant VARCHAR(255) NOT NULL, 
	batch_size BIGINT NOT NULL, 
	digest VARCHAR(255) NOT NULL, 
	exact BOOLEAN NOT NULL, 
	outcome VARCHAR(16) NOT NULL, 
	allowed_bytes BIGINT NOT NULL, 
	peak_bytes BIGINT NOT NULL, 
	tensor_bytes BIGINT NOT NULL, 
	seconds DOUBLE NOT NULL, 
	message TEXT NOT NULL, 
	study VARCHAR(255), 
	trial BIGINT, 
	host VARCHAR(255) NOT NULL, 
	username VARCHAR(255) NOT NULL, 
	version VARCHAR(255) NOT NULL, 
	created_us BIGINT NOT NULL, 
	PRIMARY KEY (signature, environment, id)
);
INSERT INTO "hpo_batch_observations" VALUES('0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','7fa04f94a58e5144c387e1414e9243ef','train','',256,'6966c17239581ae8d09926214dde24c5be9e3d0e06c4ee02571549299e66622c',1,'fits',1992294,1105080,1105080,1.37149970000791654456e-02,'',NULL,NULL,'node-1','worker','0.2.0',1798879000744530);
INSERT INTO "hpo_batch_observations" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','84173b8490f564f67dcaf145892023af','train','',130,'b811f494f415c2f3642a5f7147d997b4435ed78f4e4ecb56a30224913506aee0',1,'fits',1992294,1959704,1959704,4.64373399995565705467e-03,'',NULL,NULL,'node-1','worker','0.2.0',1798879001160864);
INSERT INTO "hpo_batch_observations" VALUES('11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','8fc2aa63efff331f5297fdbc5c063238','split','09779de8a456851d91d2eb63c633ef2d',105,'3f04cec6ab8464c6282ed74a2853b74a444757b348437e08c1aad35f6f000112',1,'fits',1992294,1957056,1957056,7.43294799985960707999e-03,'',NULL,NULL,'node-1','worker','0.2.0',1798879001503587);
INSERT INTO "hpo_batch_observations" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','b97ffad0b7bcbc03a9ad2b70c2ae323c','train','',64,'91e8603d73c28888c83385b1ebcfebebd07e53eb250c1447579c2903d80ac03f',1,'fits',3442684723,23068672,17935524,1.17655760000161535572e-02,'',NULL,NULL,'node-1','worker','0.2.0',1798879002044765);
INSERT INTO "hpo_batch_observations" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','60c1a02d5fc64ce6946a0da65bb510ba','train','',64,'91e8603d73c28888c83385b1ebcfebebd07e53eb250c1447579c2903d80ac03f',1,'late_oom',3442684723,23068672,0,0.0,'','heavy',0,'node-1','worker','0.2.0',1798879002187357);
INSERT INTO "hpo_batch_observations" VALUES('ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','fef343aadecd4d5289f419ddde5f96fb','train','',51,'91e8603d73c28888c83385b1ebcfebebd07e53eb250c1447579c2903d80ac03f',1,'late_oom',2996410777,23068672,0,0.0,'','heavy',1,'node-1','worker','0.2.0',1798879002385256);
CREATE TABLE hpo_batch_parameters (
	answer_id VARCHAR(32) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	result_id VARCHAR(32) NOT NULL, 
	value VARCHAR(255) NOT NULL, 
	number DOUBLE, 
	PRIMARY KEY (answer_id, name)
);
INSERT INTO "hpo_batch_parameters" VALUES('d994aab70fec40f094e503f71e8e57c6','too_big','58b2513f0d4a8d5f3c423055470030f3','prune',NULL);
INSERT INTO "hpo_batch_parameters" VALUES('d994aab70fec40f094e503f71e8e57c6','width','58b2513f0d4a8d5f3c423055470030f3','256',256.0);
INSERT INTO "hpo_batch_parameters" VALUES('9c2dcf1d577841d59aa0379268594515','too_big','3bd94488c361b0c60af67c03c943f1e0','shrink',NULL);
INSERT INTO "hpo_batch_parameters" VALUES('9c2dcf1d577841d59aa0379268594515','width','3bd94488c361b0c60af67c03c943f1e0','768',768.0);
INSERT INTO "hpo_batch_parameters" VALUES('8c3be76b431e467d9a464fa609fa4f46','too_big','3bd94488c361b0c60af67c03c943f1e0','split',NULL);
INSERT INTO "hpo_batch_parameters" VALUES('8c3be76b431e467d9a464fa609fa4f46','width','3bd94488c361b0c60af67c03c943f1e0','768',768.0);
INSERT INTO "hpo_batch_parameters" VALUES('f4529fdca8924a41bc7f15c1c9e5158f','too_big','6cb42d09f1262fa888738c59e11be9dc','prune',NULL);
INSERT INTO "hpo_batch_parameters" VALUES('f4529fdca8924a41bc7f15c1c9e5158f','width','6cb42d09f1262fa888738c59e11be9dc','2048',2048.0);
INSERT INTO "hpo_batch_parameters" VALUES('1e444e6f361e406db54b34902f309ddc','width','73e2d90e69aedced0d78dd912abb7c7f','512',512.0);
INSERT INTO "hpo_batch_parameters" VALUES('e8100a501d3d431997b145a2a0d5cd60','width','caa330dd7debd7c0c51a4628e5c89da4','512',512.0);
INSERT INTO "hpo_batch_parameters" VALUES('02b9cfd7a0514dc7926da1cc244f9281','width','caa330dd7debd7c0c51a4628e5c89da4','512',512.0);
CREATE TABLE hpo_batch_results (
	id VARCHAR(32) NOT NULL, 
	answer_id VARCHAR(32) NOT NULL, 
	signature VARCHAR(128) NOT NULL, 
	environment VARCHAR(64) NOT NULL, 
	name VARCHAR(255), 
	budget_bytes BIGINT NOT NULL, 
	max_batch BIGINT NOT NULL, 
	bound VARCHAR(16) NOT NULL, 
	eval_batch BIGINT, 
	peak_bytes BIGINT NOT NULL, 
	weights_bytes BIGINT NOT NULL, 
	gradients_bytes BIGINT NOT NULL, 
	optimizer_bytes BIGINT NOT NULL, 
	activations_bytes BIGINT NOT NULL, 
	other_bytes BIGINT NOT NULL, 
	message TEXT NOT NULL, 
	late_oom_batch BIGINT, 
	created_us BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "hpo_batch_results" VALUES('58b2513f0d4a8d5f3c423055470030f3','d994aab70fec40f094e503f71e8e57c6','0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-256',1992294,256,'ceiling',NULL,1105080,76840,76840,153696,797704,0,'',NULL,1798879000744530);
INSERT INTO "hpo_batch_results" VALUES('3bd94488c361b0c60af67c03c943f1e0','8c3be76b431e467d9a464fa609fa4f46','11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-768',1992294,130,'memory',NULL,1959704,230440,230440,460896,1037928,0,'',NULL,1798879001503587);
INSERT INTO "hpo_batch_results" VALUES('6cb42d09f1262fa888738c59e11be9dc','f4529fdca8924a41bc7f15c1c9e5158f','e34f4b6f53e891b4c8003b4444517e76565459efde30a0fc6927eefcbf2d0dbf','1cae8b1f49a84a60a90cb4351bfbc14ec017688f4c64404cd0954c8fedc23e37','mlp-2048',1992294,0,'memory',NULL,3506660,614440,614440,1228896,1048884,0,'',NULL,1798879001643226);
INSERT INTO "hpo_batch_results" VALUES('73e2d90e69aedced0d78dd912abb7c7f','1e444e6f361e406db54b34902f309ddc','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512',3442684723,0,'memory',NULL,23068672,153640,153640,307296,17320948,5133148,'',51,1798879002044765);
INSERT INTO "hpo_batch_results" VALUES('caa330dd7debd7c0c51a4628e5c89da4','02b9cfd7a0514dc7926da1cc244f9281','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','92d433080c0b07ecb9b19ac512da527026d735d3238a7e2d32138639b4dc6d62','mlp-512',2996410777,40,'memory',NULL,23068672,153640,153640,307296,17215348,5238748,'',51,1798879002440375);
CREATE TABLE hpo_batch_trials (
	study VARCHAR(255) NOT NULL, 
	trial BIGINT NOT NULL, 
	id VARCHAR(32) NOT NULL, 
	params TEXT NOT NULL, 
	outcome VARCHAR(16) NOT NULL, 
	message TEXT NOT NULL, 
	signature VARCHAR(128), 
	name VARCHAR(255), 
	device VARCHAR(255), 
	asked_batch BIGINT, 
	batch_size BIGINT, 
	micro_batch_size BIGINT, 
	asked_bytes BIGINT, 
	peak_bytes BIGINT, 
	trained_bytes BIGINT, 
	budget_bytes BIGINT, 
	retry_of BIGINT, 
	host VARCHAR(255) NOT NULL, 
	username VARCHAR(255) NOT NULL, 
	version VARCHAR(255) NOT NULL, 
	created_us BIGINT NOT NULL, 
	PRIMARY KEY (study, trial, id)
);
INSERT INTO "hpo_batch_trials" VALUES('sweep',0,'e5ada696c3621c13655ed79de10207db','{"width": 256, "too_big": "prune", "lr": 0.5}','fits','','0a433837bb9143c69f4da2ab14d8454307763f45d4e839d2b61142b005365c37','mlp-256','cpu',256,256,256,1105080,1105080,NULL,1992294,NULL,'node-1','worker','0.2.0',1798879000953498);
INSERT INTO "hpo_batch_trials" VALUES('sweep',1,'e5ada696c3621c13655ed79de10207db','{"width": 768, "too_big": "shrink", "lr": 1.0}','shrunk','batch 256 needs 3.0 MiB and 1.9 MiB is allowed (weights 0.2, gradients 0.2, optimizer 0.4, activations 2.1). 130 fits. It trains at 130.','11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','mlp-768','cpu',256,130,130,3159224,1959704,NULL,1992294,NULL,'node-1','worker','0.2.0',1798879001239795);
INSERT INTO "hpo_batch_trials" VALUES('sweep',2,'e5ada696c3621c13655ed79de10207db','{"width": 768, "too_big": "split", "lr": 0.5}','split','batch 256 needs 3.0 MiB and 1.9 MiB is allowed (weights 0.2, gradients 0.2, optimizer 0.4, activations 2.1). 130 fits. It trains as 4 x 64.','11e6f218d8fbab67eb0a612be5816a54da880d674906e869e2f4d9076a384f40','mlp-768','cpu',256,256,64,3159224,1579200,NULL,1992294,NULL,'node-1','worker','0.2.0',1798879001591943);
INSERT INTO "hpo_batch_trials" VALUES('sweep',3,'e5ada696c3621c13655ed79de10207db','{"width": 2048, "too_big": "prune"}','too_big','batch 256 needs 7.9 MiB and 1.9 MiB is allowed (weights 0.6, gradients 0.6, optimizer 1.2, activations 5.6). No batch size fits. The largest part is 6.0 MiB in 3 x float32[256, 2048] of ReLU/Linear [1-2] (relu, mm in backward, threshold_backward). hb.explain(work, 256) shows what bf16, checkpointing and more would give. Batch 256 would fit in a budget of 8.77 MiB.','e34f4b6f53e891b4c8003b4444517e76565459efde30a0fc6927eefcbf2d0dbf','mlp-2048','cpu',256,0,0,8294584,0,NULL,1992294,NULL,'node-1','worker','0.2.0',1798879001649231);
INSERT INTO "hpo_batch_trials" VALUES('heavy',0,'f4c0cdb3963b0cb33e70f63d9c2b84ab','{"width": 512}','late_oom','Training ran out of memory at batch 64, which the probe had passed (CUDA out of memory. Tried to allocate 6.25 GiB. GPU 0 has a total capacity of 4.00 GiB of which 3.61 GiB is free. Including non-PyTorch memory, this process has 402.00 MiB memory in use. Of the allocated memory 150.50 KiB is allocated by PyTorch, and 1.85 MiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for Memory Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)). From now on this model gets a smaller size. If validation is what ran out, give it to the Workload as evaluate=. Its point is queued again.','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','mlp-512','Null T4',64,64,64,23068672,23068672,154112,3442684723,NULL,'node-1','worker','0.2.0',1798879002195215);
INSERT INTO "hpo_batch_trials" VALUES('heavy',1,'f4c0cdb3963b0cb33e70f63d9c2b84ab','{"width": 512}','late_oom','Training ran out of memory at batch 51, which the probe had passed (CUDA out of memory. Tried to allocate 4.98 GiB. GPU 0 has a total capacity of 4.00 GiB of which 3.61 GiB is free. Including non-PyTorch memory, this process has 402.00 MiB memory in use. Of the allocated memory 150.50 KiB is allocated by PyTorch, and 1.85 MiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for Memory Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)). From now on this model gets a smaller size. If validation is what ran out, give it to the Workload as evaluate=. Its point is queued again.','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','mlp-512','Null T4',64,51,51,2996410778,23068672,154112,2996410777,0,'node-1','worker','0.2.0',1798879002391810);
INSERT INTO "hpo_batch_trials" VALUES('heavy',2,'f4c0cdb3963b0cb33e70f63d9c2b84ab','{"width": 512}','late_oom','Training ran out of memory at batch 40, which the probe had passed (CUDA out of memory. Tried to allocate 3.91 GiB. GPU 0 has a total capacity of 4.00 GiB of which 3.61 GiB is free. Including non-PyTorch memory, this process has 402.00 MiB memory in use. Of the allocated memory 150.50 KiB is allocated by PyTorch, and 1.85 MiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for Memory Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)). It holds more than its workload describes, and this study''s later trials allow for that.','ce3279f1d874b6210e9275bec43f5ee63b1a0ba98b691ec94f241bb4240a5991','mlp-512','Null T4',64,40,40,2996410778,23068672,154112,2996410777,1,'node-1','worker','0.2.0',1798879002578977);
CREATE TABLE hpo_batch_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT hpo_batch_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "hpo_batch_version" VALUES('0001');
CREATE INDEX hpo_batch_observations_outcome ON hpo_batch_observations (outcome);
CREATE INDEX hpo_batch_answers_model ON hpo_batch_answers (signature, environment);
CREATE INDEX hpo_batch_answers_result_id ON hpo_batch_answers (result_id);
CREATE INDEX hpo_batch_answers_study ON hpo_batch_answers (study, result_id);
CREATE INDEX hpo_batch_answers_host ON hpo_batch_answers (host, result_id);
CREATE INDEX hpo_batch_answers_username ON hpo_batch_answers (username, result_id);
CREATE INDEX hpo_batch_answers_version ON hpo_batch_answers (version, result_id);
CREATE INDEX hpo_batch_answers_created_us ON hpo_batch_answers (created_us, result_id);
CREATE INDEX hpo_batch_parameters_value ON hpo_batch_parameters (name, value, result_id);
CREATE INDEX hpo_batch_parameters_number ON hpo_batch_parameters (name, number, result_id);
CREATE INDEX hpo_batch_results_model ON hpo_batch_results (signature, environment);
CREATE INDEX hpo_batch_results_name ON hpo_batch_results (name, created_us);
CREATE INDEX hpo_batch_results_environment ON hpo_batch_results (environment, created_us);
CREATE INDEX hpo_batch_results_created_us ON hpo_batch_results (created_us);
CREATE INDEX hpo_batch_results_max_batch ON hpo_batch_results (max_batch);
CREATE INDEX hpo_batch_results_peak_bytes ON hpo_batch_results (peak_bytes);
CREATE VIEW hpo_batch_limits AS
SELECT r.signature, r.name, e.kind, e.device, e.capacity_bytes, r.max_batch, r.bound, r.eval_batch,
       r.peak_bytes, r.budget_bytes, r.weights_bytes, r.gradients_bytes, r.optimizer_bytes,
       r.activations_bytes, r.other_bytes, r.late_oom_batch, r.message, m.model_class, m.parameter_count,
       m.optimizer, m.autocast, m.sample_shapes, a.study, a.trial, a.params, a.host, a.username, a.version,
       datetime(r.created_us / 1000000, 'unixepoch') AS created_at, r.environment, e.settings
FROM hpo_batch_results r
JOIN hpo_batch_environments e ON e.id = r.environment
JOIN hpo_batch_models m ON m.signature = r.signature AND m.environment = r.environment
JOIN hpo_batch_answers a ON a.id = r.answer_id;
COMMIT;
